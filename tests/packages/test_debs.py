"""The packages under the real apt, dpkg, DKMS and kmod, in roots that cannot load modules."""

import json
import shutil

import guide
import pytest
from eptilab import clean_host
from eptilab.libvirt_host import HOOK_PATH, QEMU_PATH

from epti.bench.calibration import PACKAGE_PROGRAM
from epti.system.local_host import QEMU_MARKER

MODULE_NAMES = ("kvm", "kvm-intel", "kvm-amd", "kvmgt")
SOURCE_ARCHIVE = "/usr/src/linux-source-6.12.tar.xz"


@pytest.fixture
def root(installed_root):
    with clean_host.create_temporary_root(installed_root) as root:
        yield root


def get_module_paths(root):
    """Return the path that modprobe would load for each of MODULE_NAMES."""
    module_paths = root.run(
        f"modinfo -k {root.kernel_release} -n {' '.join(MODULE_NAMES)}"
    ).stdout.split()
    return dict(zip(MODULE_NAMES, module_paths, strict=True))


def get_module_variant(root):
    (variant,) = {
        "epti" if "/updates/dkms/" in path else "stock" for path in get_module_paths(root).values()
    }
    return variant


def check_next_boot(root):
    result = root.run("epti check --next-boot --json", check=False)
    return result.status, *(issue["code"] for issue in json.loads(result.stdout)["lacks"])


def get_package_version(root, package):
    return root.run(f"dpkg-query -W -f '${{Version}}' {package}").stdout


def install_stub_kernel_source(root, deb_version, sublevel):
    """Install a stub linux-source-6.12 with `deb_version`, and `sublevel` in its Makefile."""
    return root.run(
        f"""
        rm -rf fake linux-source-6.12; mkdir -p fake/DEBIAN fake/usr/src linux-source-6.12
        cd linux-source-6.12
        mkdir -p arch/x86 drivers/gpu/drm/i915 include scripts tools/arch/x86 tools/include virt
        echo 'SUBLEVEL = {sublevel}' > Makefile
        cd ..
        tar -caf fake{SOURCE_ARCHIVE} linux-source-6.12
        printf '%s\\n' 'Package: linux-source-6.12' 'Version: {deb_version}' 'Architecture: all' \\
            'Maintainer: none' 'Description: none' > fake/DEBIAN/control
        dpkg-deb --build fake fake.deb
        dpkg --install fake.deb
        """,
        check=False,
    )


def simulate_secure_boot(root, sysfs_directory, *certificates):
    """Mount a /sys in `root` that reports Secure Boot, with `certificates` enrolled."""
    efi_directory = sysfs_directory / "firmware/efi"
    for relative_path, content in {
        "efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c": b"\6\0\0\0\1",
        "mok-variables/MokListRT": b"".join(
            certificate_path.read_bytes() for certificate_path in certificates
        ),
    }.items():
        (efi_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (efi_directory / relative_path).write_bytes(content)
    root.mounts = {"/sys": sysfs_directory}


def test_installation_does_not_activate_or_move_debians_modules(root):
    assert root.run("dkms status").stdout.endswith(": installed\n")
    assert get_module_variant(root) == "stock"
    assert check_next_boot(root) == (2, "not-activated")
    verify_output = root.run(f"dpkg --verify linux-image-{root.kernel_release}", check=False).stdout
    assert "/kvm" not in verify_output.replace("/ptp_kvm", "")

    root.run("epti host activate --next-boot")
    assert (get_module_variant(root), check_next_boot(root)) == ("epti", (0,))
    root.run("epti host rollback --next-boot")
    assert get_module_variant(root) == "stock"


def test_every_dependent_module_matches_the_symbol_versions_of_epti_kvm(root):
    def read_symbol_versions(modprobe_option, module_path):
        lines = root.run(f"modprobe {modprobe_option} {module_path}").stdout.splitlines()
        return {name: int(crc, 16) for crc, name in map(str.split, lines)}

    def find_crc_mismatches(module_path):
        imported_symbols = read_symbol_versions("--dump-modversions", module_path)
        assert imported_symbols.keys() & exported_symbols.keys()
        return [
            name for name, crc in imported_symbols.items() if exported_symbols.get(name, crc) != crc
        ]

    stock_paths = get_module_paths(root)
    root.run("epti host activate --next-boot")
    epti_paths = get_module_paths(root)
    exported_symbols = read_symbol_versions("--show-exports", epti_paths["kvm"])
    for name in MODULE_NAMES[1:]:
        assert find_crc_mismatches(stock_paths[name]), (
            f"control: Debian's {name} must mismatch EPTI's kvm"
        )
        assert not find_crc_mismatches(epti_paths[name])


def test_qemu_has_every_capability_of_debians_qemu(root):
    root.run("apt install qemu-block-extra qemu-system-modules-spice")
    queries = ["query-machines", "query-cpu-definitions", "query-chardev-backends"]
    queries += ["qom-list-types", "query-migrate-capabilities", "query-qmp-schema"]

    def list_capabilities(program):
        script = "".join(
            f'{{"execute":"{query}"}}' for query in ("qmp_capabilities", *queries, "quit")
        )
        output = root.run(f"echo '{script}' | {program} -M none -display none -qmp stdio")
        assert output.stderr == ""
        replies = [json.loads(line).get("return") for line in output.stdout.splitlines()]
        capabilities = set()
        for query, reply in zip(queries, filter(None, replies), strict=True):
            if query == "query-qmp-schema":
                # The schema's type names are numbers. Most features appear as enum values.
                capabilities |= {
                    reply_item["name"]
                    for reply_item in reply
                    if reply_item["meta-type"] == "command"
                }
                capabilities |= {
                    value for reply_item in reply for value in reply_item.get("values", ())
                }
            else:
                capabilities |= {json.dumps(reply_item, sort_keys=True) for reply_item in reply}
        for help_option in ("-accel", "-audiodev", "-device", "-display", "-netdev", "-object"):
            capabilities |= set(root.run(f"{program} {help_option} help").stdout.splitlines())
        return capabilities | set(root.run(f"{program} -drive format=help").stdout.split())

    stock_capabilities, epti_capabilities = (
        list_capabilities(f"{QEMU_PATH}.distrib"),
        list_capabilities(QEMU_PATH),
    )
    assert stock_capabilities - epti_capabilities == set()
    assert "query-epti" in epti_capabilities - stock_capabilities
    assert {"rbd", "iscsi", "spice-app"} <= epti_capabilities

    # Start a machine with devices and a SPICE server from Debian's loadable modules.
    device_options = (
        "-device qxl-vga -device virtio-gpu-pci -device qemu-xhci -device usb-redir,chardev=r"
    )
    spice_options = (
        "-spice unix=on,addr=/tmp/spice,disable-ticketing=on -chardev spicevmc,id=r,name=usbredir"
    )
    monitor_commands = "(sleep 3; echo info status; echo info spice; echo info pci; echo quit)"
    monitor_output = root.run(
        f"{monitor_commands} | {QEMU_PATH} -nodefaults {spice_options} {device_options}"
        " -monitor stdio"
    ).stdout
    for expected_text in ("VM status: running", "mouse-mode: server", "1b36:0100", "1af4:1050"):
        assert expected_text in monitor_output


def test_qemu_depends_on_the_exact_version_of_debians_qemu(root):
    depends_field = root.run("dpkg-query -W -f '${Depends}' epti-qemu").stdout
    assert f"qemu-system-x86 (= {get_package_version(root, 'qemu-system-x86')})" in depends_field
    root.run("apt reinstall qemu-system-x86")
    assert QEMU_MARKER in root.get_path(QEMU_PATH).read_bytes()


def test_survey_loads_its_library(root):
    root.run("dpkg --install epti-survey_*.deb")
    result = root.run("epti survey --json --target immune -c test:///default")
    assert json.loads(result.stdout)["summary"]["mds"][0]["reason"] == "cpu-not-affected"


def test_the_tools_manual_completion_and_units_are_installed(root):
    root.run("dpkg --install epti-guest_*.deb")
    assert "Meltdown" in root.run("epti-guest status", check=False).stdout
    calibrate_result = root.run(f"{PACKAGE_PROGRAM} --help", check=False)
    assert "run `epti bench calibrate`" in calibrate_result.stderr
    assert "host activate" in root.run("zcat /usr/share/man/man1/epti.1.gz").stdout
    root.run("bash -c '. /usr/share/bash-completion/completions/epti; complete -p epti'")
    root.run("systemd-analyze verify --man=no epti.service epti-metrics.service")
    enablement_states = root.run("systemctl is-enabled epti epti-metrics", check=False).stdout
    assert enablement_states.split() == ["enabled", "disabled"]
    root.run("getent passwd epti-metrics")
    root.run("getent group epti-history && test -f /usr/lib/tmpfiles.d/epti.conf")
    assert "not well-formed" in root.run(f"echo '<' | {HOOK_PATH} web prepare", check=False).stderr


def test_a_mismatched_kernel_source_is_refused(root):
    root.run("epti host activate --next-boot")
    matching_version = get_package_version(root, "linux-source-6.12")
    assert install_stub_kernel_source(root, "6.12.1-1", 1).status == 0
    assert check_next_boot(root) == (0,), "the modules built from the matching source must remain"

    rebuild_result = root.run("dpkg-reconfigure epti-dkms")
    assert (
        f"needs linux-source-6.12={matching_version}, but 6.12.1-1 is installed"
        in rebuild_result.stderr
    )
    assert (get_module_variant(root), check_next_boot(root)) == ("stock", (2, "build-skipped"))
    assert "(build-skipped)" in root.run("epti host activate --next-boot", check=False).stderr

    # The package version matches, but the Makefile's SUBLEVEL does not.
    assert install_stub_kernel_source(root, matching_version, 1).status != 0
    assert (get_module_variant(root), check_next_boot(root)) == ("stock", (2, "build-failed"))
    assert "contains Linux 6.12.1," in root.run("cat /var/lib/dkms/epti/*/build/make.log").stdout


def test_a_kernel_without_headers_is_reported(root):
    root.run("epti host activate --next-boot")
    newer_release = "6.12.999+deb13-amd64"
    root.run(f"touch /boot/vmlinuz-{newer_release}; /etc/kernel/postinst.d/dkms {newer_release}")
    result = root.run("epti check --next-boot", check=False)
    assert result.status == 2
    assert f"linux-headers-{newer_release} is not installed (build-skipped)" in result.stdout


def test_upgrade_rebuilds_after_source_installation_and_signs_with_the_fleet_key(
    root, installed_root, tmp_path
):
    """These cases share one test, because each DKMS build takes minutes."""
    kernel_assignment = f"KERNEL={root.kernel_release}\n"
    root.run("epti host activate --next-boot; echo '# local edit' >> /etc/epti/epti.toml")
    root.run(guide.get_script("Sign the modules for Secure Boot"))
    simulate_secure_boot(root, tmp_path, root.get_path("/root/fleet.der"))
    assert check_next_boot(root) == (2, "untrusted-key"), "DKMS must have signed with its own key"

    install_stub_kernel_source(root, "6.12.1-1", 1)
    root.run(
        """
        for package in epti epti-dkms epti-qemu; do
            dpkg-deb --raw-extract ${package}_*.deb $package
            sed -Ei 's/^(Version: |.*epti \\(= )/&1:/' $package/DEBIAN/control
            dpkg-deb -Znone --build $package newer-$package.deb
        done
        dpkg --install newer-*.deb
        """
    )
    assert get_package_version(root, "epti-dkms").startswith("1:")
    assert root.get_path("/etc/epti/epti.toml").read_text().endswith("# local edit\n")
    assert root.get_path(HOOK_PATH).exists()
    assert root.run(f"dpkg-divert --listpackage {QEMU_PATH}").stdout == "epti-qemu\n"
    assert check_next_boot(root) == (2, "build-skipped")

    root.run("apt install linux-source-6.12")
    assert (get_module_variant(root), check_next_boot(root)) == ("epti", (0,))
    root.run(kernel_assignment + guide.get_script("Export the signed modules"))

    with clean_host.create_temporary_root(installed_root) as other_root:
        other_root.run("touch /etc/dkms/no-autoinstall; dpkg --install epti-dkms_*.deb")
        other_root.mounts = root.mounts
        assert check_next_boot(other_root) == (2, "not-built")
        shutil.copy(root.get_path("/root/epti-modules.tar.gz"), other_root.get_path("/root"))
        other_root.run(kernel_assignment + guide.get_script("Install the signed modules"))
        other_root.run("epti host activate --next-boot")
        signers = other_root.run(
            f"modinfo -F signer {' '.join(get_module_paths(other_root).values())}"
        ).stdout
        assert signers.splitlines() == ["EPTI fleet"] * len(MODULE_NAMES)


def test_an_unsigned_module_is_reported_under_secure_boot(root, tmp_path):
    root.run("epti host activate --next-boot")
    module_path = get_module_paths(root)["kvm-intel"]
    root.run(
        f"xzcat {module_path} > plain.ko; strip -g plain.ko;"
        f" rm {module_path}; xz -c plain.ko > {module_path}"
    )
    assert check_next_boot(root) == (0,)
    simulate_secure_boot(root, tmp_path, root.get_path("/var/lib/dkms/mok.pub"))
    assert check_next_boot(root) == (2, "unsigned-module")


@pytest.mark.parametrize("apt_command", ["remove", "purge"])
def test_removal_restores_a_stock_host(root, apt_command):
    root.run("epti host activate --next-boot")
    root.run("mkdir -p /var/lib/epti/history && touch /var/lib/epti/history/history.db")
    root.run(guide.get_script("Remove the packages").replace("purge", apt_command))
    assert get_module_variant(root) == "stock"
    assert not root.get_path(HOOK_PATH).exists()
    assert not root.get_path("/etc/depmod.d/epti.conf").exists()
    assert (
        root.get_path(QEMU_PATH).read_bytes()
        == (clean_host.build_base_root() / QEMU_PATH[1:]).read_bytes()
    )
    assert root.run("dpkg-divert --list '*qemu*'; dkms status").stdout == ""
    assert root.get_path("/var/lib/epti").exists() == (apt_command == "remove")
    if apt_command == "purge":
        assert (
            root.run("find /etc /usr /var/lib/dkms -name 'epti*' -o -name '*.epti*'").stdout == ""
        )
