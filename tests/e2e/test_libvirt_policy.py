"""The policy in a domain's XML takes effect under libvirtd, as measured by the leak oracle.

kvm_intel's parameter is always the opposite of the policy, so the tests pass only if the hook and
the daemon apply the policy. The guests under `off` are the controls.
"""

import json
import re
from contextlib import contextmanager

import pytest
from eptilab import qemu
from eptilab.compartment import compartment
from eptilab.guest import GuestConfig
from eptilab.libvirt_host import (
    PACKAGE_DIR,
    TIMEOUT_SECONDS,
    get_domain_uuid,
    running_libvirt,
)
from eptilab.polling import wait_until_on_host_clock
from support.cpu_buffers import (
    NO_VERW_ARGUMENTS,
    UNMITIGATED_ARGUMENTS,
    assert_buffers_always_cleared,
    assert_buffers_never_cleared,
    build_clearing_programs,
    measure_clearing,
)
from support.guest32 import create_guest32, install_guest32
from support.host_settings import override_kvm_parameters
from support.linux_guest import get_status, is_secret_readable, write_secret
from support.offload import (
    EXEMPTIONS_METADATA,
    PASSTHROUGH_CPU_XML,
    assert_exempt_process_leaks,
    assert_offloaded_and_protected,
    boot_default_guest,
)
from support.policy_host import (
    CONFIG_PATH,
    get_domain_report,
    run_daemon,
    run_libvirt_with_epti,
    set_live_meltdown_mode,
    store_live_policy,
)
from support.policy_xml import build_meltdown_xml, build_policy_xml

pytestmark = pytest.mark.parametrize("host", ["skylake"], indirect=True)

DISK_XML = """
<disk type='file'>
  <driver name='qemu' type='qcow2'/><source file='/tmp/disk.qcow2'/><target dev='vda'/>
</disk>"""


@pytest.fixture(scope="module")
def host_options():
    """The host kernel executes no VERW, so each observed VERW is EPTI's."""
    return {"md_clear": True, "append": NO_VERW_ARGUMENTS}


@pytest.fixture(scope="module")
def libvirt(host):
    with run_libvirt_with_epti(host) as libvirt:
        yield libvirt


def get_opposite_mode(mode):
    return "auto" if mode == "off" else "off"


@contextmanager
def boot_with_policy(libvirt, metadata, devices="", **parameters):
    config = GuestConfig(
        append=UNMITIGATED_ARGUMENTS, memory_mib=128, files=build_clearing_programs()
    )
    with (
        override_kvm_parameters(libvirt.host, **parameters),
        libvirt.boot("web", config, metadata, devices) as guest,
    ):
        write_secret(guest)
        yield guest


@contextmanager
def define_temporary_domain(libvirt, metadata):
    libvirt.define_empty_domain("empty", metadata)
    try:
        yield
    finally:
        libvirt.virsh("'destroy empty; undefine empty'", check=False)


def assert_mode_in_effect(guest, mode):
    assert is_secret_readable(guest) == (mode == "off")
    assert get_status(guest).policy == mode


def is_clearing_buffers(guest):
    return not measure_clearing(guest, "clearing syscall")["uncleared"]


def change_live_mode(libvirt, daemon, mode):
    set_live_meltdown_mode(libvirt, "web", mode)
    # The daemon logs this line when it receives QEMU's event.
    daemon.wait_for_log("meltdown", "domain=web", f"policy={mode}")


def save_and_restore(libvirt):
    libvirt.virsh("'save web /job/web.save; restore /job/web.save'")
    libvirt.host.run("rm web.save")


def get_start_error(libvirt):
    result = libvirt.virsh("start empty", check=False)
    assert result.status
    assert libvirt.virsh("domstate empty").stdout.strip() == "shut off"
    return result.stderr


def test_the_policy_persists_across_a_restore_and_daemon_and_hook_crashes(host, libvirt):
    with boot_with_policy(libvirt, build_meltdown_xml("off"), epti="auto", epti_mds="off") as guest:
        assert_mode_in_effect(guest, "off")
        assert not is_clearing_buffers(guest)
        with run_daemon(host) as daemon:
            store_live_policy(libvirt, "web", "<meltdown mode='require'/><mds mode='auto'/>")
            daemon.wait_for_log("meltdown", "domain=web", "policy=require")
        # The daemon has been killed.
        assert_mode_in_effect(guest, "require")
        assert is_clearing_buffers(guest)

        save_and_restore(libvirt)
        assert_mode_in_effect(guest, "require")
        assert is_clearing_buffers(guest)

        hook_path = f"{PACKAGE_DIR}/hook.py"
        host.run(f"mv {hook_path} hook.py && echo 'import os; os.abort()' > {hook_path}")
        try:
            libvirt.stop()
            libvirt.start()
            assert_mode_in_effect(guest, "require")
            with define_temporary_domain(libvirt, build_meltdown_xml("require")):
                assert "Hook script execution failed" in get_start_error(libvirt)
        finally:
            host.run(f"mv hook.py {hook_path}")
    assert host.run("ls /run/epti").stdout == ""
    # libvirt taints every restored domain that uses host-passthrough.
    qemu_log = host.read("/var/log/libvirt/qemu/web.log").decode()
    assert set(re.findall(r"is tainted: (\S+)", qemu_log)) == {"host-cpu"}


def test_a_default_kernel_is_protected_under_offload(libvirt):
    with boot_default_guest(libvirt, "web", PASSTHROUGH_CPU_XML, EXEMPTIONS_METADATA) as guest:
        assert_offloaded_and_protected(guest)
        assert_exempt_process_leaks(guest)


@pytest.fixture(scope="module")
def peer(host, libvirt):
    """A second libvirtd with the hook and no daemon, and its own /run/epti."""
    with compartment(host, "peer") as peer_host, running_libvirt(peer_host, "peer") as peer_libvirt:
        yield peer_libvirt


@pytest.mark.full
@pytest.mark.parametrize("mode", ["off", "auto", "require", "force"])
def test_each_mode_is_in_effect_after_start_restore_revert_and_migration(host, libvirt, peer, mode):
    host.run("qemu-img create -q -f qcow2 /tmp/disk.qcow2 1M")
    with boot_with_policy(
        libvirt, build_meltdown_xml(mode), DISK_XML, epti=get_opposite_mode(mode)
    ) as guest:
        assert_mode_in_effect(guest, mode)
        save_and_restore(libvirt)
        assert_mode_in_effect(guest, mode)

        libvirt.virsh("snapshot-create-as web before")
        try:
            with run_daemon(host) as daemon:
                for live_mode in (get_opposite_mode(mode), mode, get_opposite_mode(mode)):
                    change_live_mode(libvirt, daemon, live_mode)
                    assert_mode_in_effect(guest, live_mode)
            libvirt.virsh("snapshot-revert web before")
            assert_mode_in_effect(guest, mode)
        finally:
            libvirt.virsh("snapshot-delete web before --metadata", check=False)

        guest.admit(peer)
        # --unsafe is needed because libvirt cannot detect that both hosts share the disk.
        libvirt.virsh(f"migrate --live --unsafe web {peer.uri}")
        guest.libvirt = peer
        assert_mode_in_effect(guest, mode)
        # The migration stream also contains `require`, so check that the hook wrote the policy
        # file.
        assert f"meltdown={mode}" in peer.host.run(f"cat /run/epti/{guest.uuid}").stdout


@contextmanager
def start_guest32_under_off(libvirt):
    """Start the 32-bit domain `old`, which EPTI cannot protect, with the host default `off`."""
    host = libvirt.host
    install_guest32(host)
    # Both libvirtd instances read this file.
    libvirt.write_file(CONFIG_PATH, "defaults.meltdown = 'off'")
    try:
        create_guest32(libvirt, "old")
        assert_guest32_runs(libvirt)
        yield
    finally:
        host.run(f"rm {CONFIG_PATH}")
        libvirt.virsh("destroy old", check=False)


def assert_guest32_runs(libvirt):
    """Assert that the domain runs, and that its user process writes to the console."""
    host, command = libvirt.host, f"wc -c < /job/{get_domain_uuid('old')}.console"
    initial_size = host.run(command).stdout
    wait_until_on_host_clock(
        host, lambda: host.run(command).stdout != initial_size, "the guest's process"
    )
    assert libvirt.virsh("domstate old").stdout.strip() == "running"
    # The guest never halts and the host has one CPU, so lower QEMU's priority.
    host.run("renice 19 $(ls /proc/$(cat /run/libvirt/qemu/old.pid)/task)")


@pytest.mark.full
def test_virsh_migrate_fails_where_require_would_pause_the_guest(libvirt, peer):
    with start_guest32_under_off(libvirt):
        # No daemon runs, so the new default applies only to QEMU processes that start later.
        libvirt.write_file(CONFIG_PATH, "defaults.meltdown = 'require'")
        # A tunnelled migration resembles a restore: it uses a pipe, the guest is paused, and there
        # is no return path.
        for options in ("--live", "--p2p --tunnelled"):
            result = libvirt.virsh(f"migrate {options} old {peer.uri}", check=False)
            assert result.status == 1
            assert "EPTI cannot protect the incoming guest (guest-32bit)" in result.stderr
            assert peer.virsh("list --all --name").stdout.split() == []
            assert_guest32_runs(libvirt)

        libvirt.virsh("'save old /job/old.save; restore /job/old.save'")
        assert get_domain_report(libvirt, "old")["meltdown"] == {
            "state": "blocked",
            "reason": "guest-32bit",
        }


@pytest.mark.full
def test_policy_set_pauses_a_guest_only_with_force(host, libvirt):
    command = "policy set old --live --wait --meltdown"
    with start_guest32_under_off(libvirt), run_daemon(host):
        result = libvirt.epti(f"{command} require")
        assert result.status == 1
        assert "would pause the guest as blocked (guest-32bit)" in result.stderr
        assert "urn:epti:policy" not in libvirt.virsh("dumpxml old").stdout
        assert_guest32_runs(libvirt)

        result = libvirt.epti(f"{command} require --force")
        assert result.status == 1
        assert "old as blocked (guest-32bit)" in result.stderr
        libvirt.epti(f"{command} auto", check=True)
        libvirt.virsh("resume old")
        assert_guest32_runs(libvirt)


@pytest.mark.full
def test_policy_set_changes_a_linux_guest_from_off_to_require(host, libvirt):
    with (
        boot_with_policy(libvirt, build_meltdown_xml("off"), epti="auto") as guest,
        run_daemon(host),
    ):
        libvirt.epti("policy set web --meltdown require --live --wait", check=True)
        assert_mode_in_effect(guest, "require")


@pytest.mark.full
def test_the_domains_mds_mode_overrides_the_module_parameter(host, libvirt):
    with boot_with_policy(libvirt, build_policy_xml("<mds mode='auto'/>"), epti_mds="off") as guest:
        assert_buffers_always_cleared(guest)
        save_and_restore(libvirt)
        assert is_clearing_buffers(guest)

        with run_daemon(host) as daemon:
            libvirt.epti("policy set web --mds off --live --wait", check=True)
            assert_buffers_never_cleared(guest)
            assert not is_secret_readable(guest)
            daemon.wait_for_log("mds", "state=exposed reason=policy-off")

            store_live_policy(libvirt, "web", "<meltdown mode='off'/><mds mode='clear'/>")
            daemon.wait_for_log("clearing", "policy=clear")
            assert_buffers_always_cleared(guest)
        report = get_domain_report(libvirt, "web")
        assert (report["mds"]["state"], report["in_effect"]["mds"]) == ("protected", "clear")
        assert report["drift"] == {}


@pytest.mark.full
def test_the_daemon_reconciles_drift_and_the_commands_report_the_state(host, libvirt):
    with boot_with_policy(libvirt, build_meltdown_xml("off"), epti="auto") as guest:
        assert libvirt.epti("audit web").status == 2
        set_live_meltdown_mode(libvirt, "web", "force")
        assert get_domain_report(libvirt, "web")["drift"] == {"meltdown": "not-applied"}
        assert_mode_in_effect(guest, "off")

        with run_daemon(host) as daemon:
            daemon.wait_for_log("meltdown", "policy=force")
            assert_mode_in_effect(guest, "force")

            libvirt.stop()
            daemon.wait_for_log("disconnected")
            libvirt.write_file(CONFIG_PATH, "minimum.meltdown = 'require'")
            try:
                libvirt.start()
                daemon.wait_for_log("meltdown", "policy=require")
                assert_mode_in_effect(guest, "require")
                # This URI is treated as remote, so the minimum comes only from the host record.
                remote_report = get_domain_report(
                    libvirt, "web", "--connect qemu+tcp://127.0.0.1/system"
                )
                assert remote_report["policy"]["meltdown"]["source"] == "minimum"
                assert remote_report["recorded"]
                assert remote_report["drift"] == {}
            finally:
                host.run(f"rm {CONFIG_PATH}")

            for mode in ("off", "auto"):
                libvirt.epti(f"policy set web --meltdown {mode} --live --wait", check=True)
                assert_mode_in_effect(guest, mode)
            result = libvirt.epti(f"check --json --timeout {TIMEOUT_SECONDS}", check=True)
            (host_check,) = json.loads(result.stdout)["hosts"]
            required_facts = ("vmfunc", "modules", "qemu", "hook", "daemon")
            assert all(host_check["facts"][fact] for fact in required_facts), host_check
            assert not [line for line in daemon.log_lines if line.startswith("failed")]

        audit_report = json.loads(libvirt.epti("audit web --json", check=True).stdout)["audit"]
        assert "gdt" in {page["kind"] for page in audit_report["translates"]}
        unprivileged_launcher = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
        status_table = host.run(f"{unprivileged_launcher} epti status --only meltdown").stdout
        assert re.search(r"web +auto +auto +protected +protected", status_table), status_table
        assert host.run(f"{unprivileged_launcher} touch /run/epti/{guest.uuid}", check=False).status


@pytest.mark.full
def test_the_report_shows_an_exposure_and_the_protection_after_it(host, libvirt):
    def get_categories():
        result = libvirt.epti("report web --only meltdown --until 9999-01-01 --json")
        domains = json.loads(result.stdout).get("domains", ())
        return [
            interval["category"]
            for domain in domains
            for interval in domain["hazards"]["meltdown"]["intervals"]
            if interval["category"] in ("exposed", "protected")
        ]

    host.run("rm -rf /var/lib/epti")
    with boot_with_policy(libvirt, build_meltdown_xml("off"), epti="auto") as guest:
        daemon_process = host.start("exec epti daemon --interval 1 2> /dev/null")
        try:
            assert_mode_in_effect(guest, "off")
            wait_until_on_host_clock(host, get_categories, "the first span")
            assert set(get_categories()) == {"exposed"}
            libvirt.epti("policy set web --meltdown auto --live --wait", check=True)
            assert_mode_in_effect(guest, "auto")
            wait_until_on_host_clock(
                host, lambda: get_categories()[-1] == "protected", "a protected span"
            )
        finally:
            daemon_process.kill()
            daemon_process.wait(check=False)
        assert get_categories()[0] == "exposed"


@pytest.mark.full
def test_top_reports_the_trap_path(host, libvirt):
    with boot_with_policy(
        libvirt, build_meltdown_xml("auto"), epti="off", epti_trampolines="N"
    ) as guest:
        workload = guest.start("while :; do sleep 0.05; done")
        command = f"top --json --interval 0.3 --timeout {TIMEOUT_SECONDS}"
        report = json.loads(libvirt.epti(command, check=True).stdout)
        workload.kill()
    assert report["domains"][0]["per_second"]["epti_slow_entries"] > 0
    assert {"slow_entry", "slow_return"} & {site["event"] for site in report["sites"]}
    assert host.run("ls /sys/kernel/tracing/instances").stdout == ""


@pytest.mark.full
def test_virsh_start_reports_a_misspelt_mode(libvirt):
    with define_temporary_domain(libvirt, build_policy_xml("<meltdown mode='requrie'/>")):
        assert "policy/meltdown/@mode: unknown value 'requrie'" in get_start_error(libvirt)


@contextmanager
def replace_host_component(libvirt, replace_component, restore_component):
    """Call `replace_component` before the block and `restore_component` after it.

    libvirtd is stopped during each call. A restart is faster than a new probe of QEMU.
    """

    def restart_libvirt_with(change_component):
        libvirt.stop()
        change_component()
        libvirt.host.run("chgrp kvm /dev/kvm && chmod 660 /dev/kvm")
        libvirt.start()

    restart_libvirt_with(replace_component)
    try:
        yield
    finally:
        restart_libvirt_with(restore_component)


def assert_only_require_is_refused(libvirt, expected_error):
    with define_temporary_domain(libvirt, build_meltdown_xml("require")):
        assert expected_error in get_start_error(libvirt)
        libvirt.define_empty_domain("empty", build_meltdown_xml("force"))
        libvirt.virsh("start empty")


@pytest.mark.full
def test_require_fails_closed_with_stock_modules(host, libvirt):
    with replace_host_component(
        libvirt, lambda: host.load_kvm("stock"), lambda: host.load_kvm("epti")
    ):
        assert_only_require_is_refused(libvirt, "EPTI's KVM modules are not loaded")


@pytest.mark.full
def test_require_fails_closed_with_stock_qemu(host, libvirt):
    with replace_host_component(libvirt, lambda: qemu.uninstall(host), lambda: qemu.install(host)):
        assert_only_require_is_refused(libvirt, "is not EPTI's QEMU")
