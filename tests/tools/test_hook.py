"""Test the hook on a fake host. tests/e2e/test_libvirt_policy.py tests it with real libvirt."""

import os
import re
import stat
import subprocess
import sys

import pytest
from eptilab.paths import PROJECT_DIR
from fake_host import CPU_SYSFS, MODE_PARAMETER, UUID, build_domain_xml
from support.policy_xml import build_meltdown_xml, build_policy_xml

from epti.system import local_host

REQUIRE_XML = build_domain_xml(build_meltdown_xml("require"))
HOOK_SCRIPT = PROJECT_DIR / "host/qemu-hook"


@pytest.mark.parametrize("mode", ["off", "auto", "require", "force"])
def test_policy_file_exists_from_prepare_to_release(fake_host, capsys, mode):
    xml = build_domain_xml(build_meltdown_xml(mode))
    for operation in ("prepare", "start"):
        assert fake_host.run_hook(operation, xml) == 0
        assert fake_host.read_policy_file() == f"[epti]\nmeltdown={mode}\npassthrough=allow\n"
    assert fake_host.run_hook("release", xml) == 0
    assert list(fake_host.get_path("/run/epti").iterdir()) == []
    assert capsys.readouterr() == ("", "")


def test_policy_file_permissions_are_independent_of_umask(fake_host):
    previous_umask = os.umask(0o077)
    try:
        fake_host.run_hook("prepare", REQUIRE_XML)
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(fake_host.get_path("/run/epti").stat().st_mode) == 0o755
    assert stat.S_IMODE(fake_host.get_path(f"/run/epti/{UUID}").stat().st_mode) == 0o644


def test_world_writable_policy_directory_is_refused(fake_host, capsys):
    fake_host.get_path("/run/epti").mkdir()
    fake_host.get_path("/run/epti").chmod(0o777)
    assert fake_host.run_hook("prepare", REQUIRE_XML) == 1
    assert "only root can write" in capsys.readouterr().err


def test_prepare_replaces_a_stale_policy_file(fake_host):
    fake_host.run_hook("prepare", build_domain_xml(build_meltdown_xml("off")))
    assert fake_host.run_hook("prepare", build_domain_xml()) == 0
    assert fake_host.read_policy_file() == "[epti]\npassthrough=allow\n"


@pytest.mark.parametrize(
    ("inject_fault", "expected_message"),
    [
        (lambda fake_host: fake_host.use_stock_modules(), "modules are not loaded"),
        (
            lambda fake_host: fake_host.use_stock_qemu(),
            "is not EPTI's QEMU, and kvm_intel.epti is auto",
        ),
        (lambda fake_host: fake_host.set_kvm_capabilities(0b00011), "the CPU or KVM lacks"),
        (lambda fake_host: fake_host.get_path("/dev/kvm").unlink(), "/dev/kvm cannot be opened"),
    ],
)
def test_only_require_fails_closed(fake_host, capsys, inject_fault, expected_message):
    inject_fault(fake_host)
    assert fake_host.run_hook("prepare", REQUIRE_XML) == 1
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert re.search(rf"meltdown=require \(metadata\) cannot be met: .*{expected_message}", stderr)
    for mode in ("off", "auto", "force"):
        assert fake_host.run_hook("prepare", build_domain_xml(build_meltdown_xml(mode))) == 0


def test_require_refuses_a_domain_without_kvm(fake_host):
    assert (
        fake_host.run_hook(
            "prepare", build_domain_xml(build_meltdown_xml("require"), domain_type="qemu")
        )
        == 1
    )


def test_require_accepts_stock_qemu_if_the_module_parameter_is_require(fake_host):
    fake_host.use_stock_qemu()
    fake_host.write_file(MODE_PARAMETER, "require\n")
    assert fake_host.run_hook("prepare", REQUIRE_XML) == 0


def test_require_accepts_stock_modules_on_an_unaffected_cpu(fake_host):
    fake_host.use_stock_modules()
    fake_host.write_file(f"{CPU_SYSFS}/vulnerabilities/meltdown", "Not affected\n")
    assert fake_host.run_hook("prepare", REQUIRE_XML) == 0
    assert fake_host.read_policy_file() == "[epti]\npassthrough=allow\n"


def test_cpu_with_unknown_vulnerability_is_treated_as_affected(fake_host):
    fake_host.use_stock_modules()
    fake_host.get_path(f"{CPU_SYSFS}/vulnerabilities/meltdown").unlink()
    assert fake_host.run_hook("prepare", REQUIRE_XML) == 1


def test_session_libvirt_refuses_only_require(fake_host, monkeypatch):
    monkeypatch.setattr("epti.enforcement.policy_file.has_write_access", lambda _: False)
    assert fake_host.run_hook("prepare", build_domain_xml(build_meltdown_xml("auto"))) == 0
    assert fake_host.run_hook("prepare", REQUIRE_XML) == 1
    assert not fake_host.get_path("/run/epti").exists()


def test_isolate_is_refused_if_sibling_threads_are_shared(fake_host, capsys):
    xml = build_domain_xml(build_policy_xml("<mds smt='isolate'/>"))
    assert fake_host.run_hook("prepare", xml) == 0
    fake_host.write_file(f"{CPU_SYSFS}/smt/active", "1\n")
    assert fake_host.run_hook("prepare", xml) == 1
    assert "smt=isolate (metadata) cannot be met: SMT is on" in capsys.readouterr().err


def test_invalid_config_fails_only_start_operations(fake_host, capsys):
    fake_host.run_hook("prepare", REQUIRE_XML)
    fake_host.write_config("[minimum]\nmeltdown = 'requrie'")
    for operation in ("reconnect", "started", "stopped", "migrate", "restore", "attach", "release"):
        assert fake_host.run_hook(operation, REQUIRE_XML) == 0
    assert capsys.readouterr() == ("", "")
    assert fake_host.run_hook("prepare", build_domain_xml()) == 1
    assert "'requrie'" in capsys.readouterr().err


def test_path_traversal_in_uuid_is_rejected(fake_host):
    fake_host.write_file("/run/other", "")
    assert fake_host.run_hook("release", build_domain_xml(uuid="../other")) == 1
    assert fake_host.get_path("/run/other").exists()


@pytest.mark.parametrize(
    ("operation", "expected_status"),
    [("prepare", 9), ("start", 9), ("reconnect", 0), ("migrate", 0), ("restore", 0), ("new", 0)],
)
def test_python_failure_affects_only_prepare_and_start(tmp_path, operation, expected_status):
    failing_python = tmp_path / "python3"
    failing_python.write_text("#!/bin/sh\necho output\nexit 9\n")
    failing_python.chmod(0o755)
    script = HOOK_SCRIPT.read_text().replace("/usr/bin/python3", str(failing_python))
    command = ["sh", "-c", script, "epti", "web-1", operation, "begin", "-"]
    xml = b"<interface type='hostdev'>"
    result = subprocess.run(command, input=xml, capture_output=True, check=False)
    assert (result.returncode, result.stdout) == (
        expected_status,
        b"output\n" if expected_status else b"",
    )


def test_hook_does_not_import_libvirt_click_or_rich():
    python_code = "import sys, epti.hook; print(*{'libvirt', 'click', 'rich'} & set(sys.modules))"
    imported_modules = subprocess.check_output(
        [sys.executable, "-c", python_code], cwd=PROJECT_DIR / "src", text=True
    )
    assert imported_modules.strip() == ""


def test_capability_number_matches_the_abi():
    abi_header = (PROJECT_DIR / "kvm/eptI/abi.h").read_text()
    assert re.search(rf"#define KVM_CAP_EPTI\s+{local_host.KVM_CAP_EPTI:#x}\n", abi_header)
