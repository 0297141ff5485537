"""Test host/install and the files that it installs, with Debian 13's Python."""

import pytest
from eptilab.builders import debian, extras
from eptilab.paths import PROJECT_DIR
from eptilab.process import run_command


@pytest.fixture(scope="module")
def install_root(tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("install")
    run_command(
        debian.wrap_command(
            "python3", "-m", "venv", "--system-site-packages", "--without-pip", temporary_directory
        )
    )
    (site_packages,) = temporary_directory.glob("lib/python*/site-packages")
    (site_packages / "epti.pth").write_text(f"{PROJECT_DIR}/src\n")
    destination_directory = temporary_directory / "root"
    (destination_directory / "etc/epti").mkdir(parents=True)
    (destination_directory / "etc/epti/epti.toml").write_text("# local change\n")
    run_command(
        debian.wrap_command(
            "env",
            f"DESTDIR={destination_directory}",
            f"PYTHON={temporary_directory}/bin/python",
            "host/install",
        )
    )
    return destination_directory


def test_existing_config_is_not_overwritten(install_root):
    assert (install_root / "etc/epti/epti.toml").read_text() == "# local change\n"


def test_installed_hook_imports_the_package(install_root):
    script = f"echo '<domain' | {install_root}/etc/libvirt/hooks/qemu.d/epti web prepare 2>&1 || :"
    assert run_command(debian.wrap_command("sh", "-c", script)).startswith(
        "epti: the domain's XML: not well-formed"
    )


def test_bash_loads_the_completion(install_root):
    script = f". {install_root}/usr/share/bash-completion/completions/epti && complete -p epti"
    assert "_epti_completion" in run_command(debian.wrap_command("bash", "-c", script))


@pytest.mark.parametrize("unit_name", ["epti.service", "epti-metrics.service", "epti-nova.service"])
def test_systemd_accepts_the_unit(install_root, unit_name):
    unit_path = install_root / "usr/lib/systemd/system" / unit_name
    script = f"mkdir /run; systemd-analyze verify --man=no {unit_path} 2>&1 || :"
    output = run_command(debian.wrap_command("sh", "-c", script))
    # The package is not installed in the lab's root.
    error_messages = {line.split(": ")[1] for line in output.splitlines()}
    assert error_messages == {"Command epti is not executable"}


@pytest.mark.full
def test_apparmor_compiles_the_libvirt_profile_with_the_epti_rules(install_root):
    apparmor_root = extras.extract_packages("apparmor")
    include_directories = [
        root / "etc/apparmor.d" for root in (install_root, apparmor_root, debian.get_root())
    ]
    parser_command = [apparmor_root / "usr/sbin/apparmor_parser", "--config-file=/dev/null", "-QK"]
    parser_command += [
        f"--Include={include_directory}" for include_directory in include_directories
    ]
    profile_path = debian.get_root() / "etc/apparmor.d/libvirt/TEMPLATE.qemu"
    assert "run/epti/" in run_command(
        debian.wrap_command(*parser_command, "--preprocess", profile_path)
    )
    run_command(debian.wrap_command(*parser_command, profile_path))
