"""Offload under libvirtd: guests with default command lines are protected, and stay protected.

Each guest allows exemptions, so that an exempt process is the control that leaks.
"""

from contextlib import ExitStack, contextmanager

import pytest
from eptilab import qemu
from eptilab.compartment import compartment
from eptilab.guest import GuestConfig
from eptilab.libvirt_host import HOOK_PATH, TIMEOUT_SECONDS, running_libvirt
from support.cpu_buffers import NO_VERW_ARGUMENTS, build_clearing_programs, measure_clearing
from support.linux_guest import assert_kernel_hidden, boot_linux, is_secret_readable, write_secret
from support.offload import (
    EXEMPTIONS_METADATA,
    FULL_OFFLOAD,
    NO_VMX_XML,
    OFFLOAD_METADATA,
    PASSTHROUGH_CPU_XML,
    assert_exempt_process_leaks,
    assert_offloaded_and_protected,
    assert_on_fast_path,
    boot_default_guest,
    build_model_xml,
    get_exemption_state,
    read_vulnerability,
    redefine_domain,
)
from support.policy_host import (
    CONFIG_PATH,
    get_domain_report,
    run_daemon,
    run_libvirt_with_epti,
    store_live_policy,
)
from support.policy_xml import build_policy_xml
from support.two_hosts import LONG_TIMEOUT_OPTIONS, parse_json_result

pytestmark = [pytest.mark.full, pytest.mark.parametrize("host", ["skylake"], indirect=True)]

# The kernel and the CPU of each domain. Nehalem has no PCID.
DOMAINS = {
    "model": ("5.10", f"<cpu mode='host-model'>{NO_VMX_XML}</cpu>"),
    "named": ("6.1", build_model_xml("Nehalem")),
    "passthrough": ("6.12", PASSTHROUGH_CPU_XML),
}
# How a host without EPTI refuses each domain: libvirt checks a CPU model, and QEMU the stream.
STOCK_ERRORS = {
    "named": "missing features: rdctl-no",
    "passthrough": "load of",
}
FORCED_FEATURES = "host,-vmx,+rdctl-no,+mds-no,x-force-features=on"
FORCE_FEATURES_XML = """
<commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>
  <arg value='-global'/><arg value='x86_64-cpu.x-force-features=on'/>
</commandline>"""
WINDOWS_METADATA = """
<libosinfo xmlns='http://libosinfo.org/xmlns/libvirt/domain/1.0'>
  <os id='http://microsoft.com/win/2k22'/>
</libosinfo>"""


@pytest.fixture(scope="module")
def host_options():
    """The host kernel executes no VERW, so each observed VERW is EPTI's."""
    return {"md_clear": True, "append": NO_VERW_ARGUMENTS}


@pytest.fixture(scope="module")
def libvirt(host):
    with run_libvirt_with_epti(host) as libvirt:
        yield libvirt


@pytest.fixture(scope="module")
def peer(host, libvirt):
    with compartment(host, "peer") as peer_host, running_libvirt(peer_host, "peer") as peer_libvirt:
        yield peer_libvirt


def create_disk(host, name):
    """Create a disk for internal snapshots, and return its XML."""
    host.run(f"qemu-img create -q -f qcow2 /tmp/{name}.qcow2 1M")
    return (
        "<disk type='file'><driver name='qemu' type='qcow2'/>"
        f"<source file='/tmp/{name}.qcow2'/><target dev='vda'/></disk>"
    )


@pytest.fixture(scope="module")
def get_guest(host, libvirt):
    """Return a function that boots each of DOMAINS at its first use."""
    guests = {}

    def get_or_boot_guest(name):
        if name not in guests:
            kernel, cpu_xml = DOMAINS[name]
            guests[name] = stack.enter_context(
                boot_default_guest(
                    libvirt, name, cpu_xml, EXEMPTIONS_METADATA, kernel, create_disk(host, name)
                )
            )
        return guests[name]

    with ExitStack() as stack:
        yield get_or_boot_guest


@contextmanager
def define_empty_domain(libvirt, metadata, cpu_xml, devices=""):
    libvirt.define_empty_domain("empty", metadata, devices)
    try:
        redefine_domain(libvirt, cpu_xml)
        yield
    finally:
        libvirt.virsh("'destroy empty; undefine empty --snapshots-metadata'", check=False)


def get_virsh_error(libvirt, command):
    result = libvirt.virsh(command, check=False)
    assert result.status, command
    print(result.stderr)
    return result.stderr


def get_offload_mask(libvirt, domain_name):
    stats_text = libvirt.virsh(f"domstats --vm {domain_name}").stdout
    return int(stats_text.partition("vm.epti_offload.cur=")[2].split()[0])


@contextmanager
def use_stock_host(libvirt, stock_modules=False):
    """Replace EPTI's QEMU and hook, and optionally its modules, with those of a stock host."""
    host = libvirt.host

    def restart_libvirt(install_qemu, hook_mode, kvm_variant):
        libvirt.stop()
        install_qemu(host)
        host.run(f"chmod {hook_mode} {HOOK_PATH}")
        if stock_modules:
            host.load_kvm(kvm_variant)
            host.run("chgrp kvm /dev/kvm && chmod 660 /dev/kvm")
        libvirt.start()

    restart_libvirt(qemu.uninstall, "-x", "stock")
    try:
        yield
    finally:
        restart_libvirt(qemu.install, "+x", "epti")


@pytest.mark.parametrize("name", DOMAINS)
def test_a_default_kernel_leaves_its_mitigations_to_epti(get_guest, name):
    guest = get_guest(name)
    cpu_flags = guest.run("grep -m1 ^flags /proc/cpuinfo").stdout.split()
    assert ("pcid" in cpu_flags, "pti" in cpu_flags) == (name != "named", False)
    assert_offloaded_and_protected(guest)
    assert_kernel_hidden(guest)
    assert_on_fast_path(guest)
    assert_exempt_process_leaks(guest)
    # No later test uses this guest, and one of them must unload KVM.
    if name not in STOCK_ERRORS:
        guest.remove()


def test_status_shows_offload(libvirt, get_guest):
    report = get_domain_report(libvirt, get_guest("passthrough").uuid)
    assert (report["offload"], report["drift"]) == (["meltdown", "mds"], {})
    assert report["meltdown"]["state"] == report["mds"]["state"] == "protected"
    assert "l1tf-swap-limit" in report["dropped_mitigations"]


def test_neither_a_policy_change_nor_a_reboot_exposes_the_guest(host, libvirt, get_guest):
    guest = get_guest("passthrough")
    result = libvirt.epti("policy set passthrough --live --meltdown off --mds off --offload off")
    assert result.status == 1
    for key in ("meltdown", "mds", "offload"):
        assert f"{key}=off would expose the running guest" in result.stderr

    with run_daemon(host) as daemon:
        # libvirt stores any metadata. Only its stronger setting, exemptions=deny, is applied.
        store_live_policy(libvirt, "passthrough", "<meltdown mode='off'/><mds mode='off'/>")
        daemon.wait_for_log("applied", "domain=passthrough", 'meltdown="auto (offload)"')
        process = guest.start("read go; reboot -f")
        guest.expect_new_agent()
        process.write(b"\n")
        guest.wait_until_ready(TIMEOUT_SECONDS)
        write_secret(guest)
        assert_offloaded_and_protected(guest)
        assert get_exemption_state(guest) == "deny"

        command = "policy set passthrough --live --reset --offload on --exemptions allow"
        libvirt.epti(f"{command} --wait --timeout 600", check=True)
    assert_exempt_process_leaks(guest)


@pytest.mark.parametrize(
    ("metadata", "cpu_xml", "expected_error"),
    [
        (
            build_policy_xml("<meltdown mode='off' offload='on'/>"),
            PASSTHROUGH_CPU_XML,
            "meltdown=off (metadata) would leave the guest exposed",
        ),
        (OFFLOAD_METADATA, "<cpu mode='host-model'/>", "a guest with the CPU feature vmx"),
        (OFFLOAD_METADATA + WINDOWS_METADATA, PASSTHROUGH_CPU_XML, "the guest is not Linux"),
        (
            "",
            build_model_xml("Nehalem", "arch-capabilities", "rdctl-no") + FORCE_FEATURES_XML,
            "Cannot give the guest rdctl-no on an affected CPU: its EPTI policy has offload=off",
        ),
    ],
    ids=["meltdown-off", "vmx", "windows", "forced"],
)
def test_a_cold_boot_is_refused_with_its_cause(libvirt, metadata, cpu_xml, expected_error):
    with define_empty_domain(libvirt, metadata, cpu_xml):
        assert expected_error in get_virsh_error(libvirt, "start empty")


def test_a_restore_adds_no_feature_and_a_revert_enforces_those_that_it_adds(host, libvirt):
    with define_empty_domain(libvirt, "", build_model_xml("Nehalem"), create_disk(host, "empty")):
        libvirt.virsh("'start empty --paused; snapshot-create-as empty before'")
        libvirt.virsh("save empty /job/empty.save")
        libvirt.write_file(CONFIG_PATH, "defaults.offload = 'on'")
        try:
            libvirt.virsh("restore /job/empty.save")
            assert get_offload_mask(libvirt, "empty") == 0
            # libvirt gives the hook the same XML as at a cold boot.
            libvirt.virsh("snapshot-revert empty before")
            assert get_offload_mask(libvirt, "empty") == FULL_OFFLOAD
        finally:
            host.run(f"rm {CONFIG_PATH}")


def test_a_migration_to_stock_qemu_is_refused(libvirt, peer, get_guest):
    guests = {name: get_guest(name) for name in ("named", "passthrough")}
    with use_stock_host(peer):
        for name, guest in guests.items():
            guest.admit(peer)
            command = f"migrate --live --unsafe {name} {peer.uri}"
            assert STOCK_ERRORS[name] in get_virsh_error(libvirt, command)
            assert_offloaded_and_protected(guest)
        result = libvirt.epti(f"migrate passthrough {peer.uri} --allow-exposed --json")
        blocker = parse_json_result(result, 1)["obstacle"]
        assert blocker["code"] == "offload-unavailable"
        assert "its QEMU is not EPTI's" in blocker["message"]


@pytest.mark.parametrize("name", ["named", "passthrough"])
def test_offload_and_exemptions_survive_a_migration(libvirt, peer, get_guest, name):
    guest = get_guest(name)
    guest.admit(peer)
    result = libvirt.epti(f"migrate {name} {peer.uri} --dry-run {LONG_TIMEOUT_OPTIONS} --json")
    assert parse_json_result(result, 0)["result"] == "would-move"
    # --unsafe is needed because libvirt cannot detect that both hosts share the disk.
    libvirt.virsh(f"migrate --live --unsafe {name} {peer.uri}")
    guest.libvirt = peer
    assert_offloaded_and_protected(guest)
    assert_exempt_process_leaks(guest)
    peer.virsh(f"migrate --live --unsafe {name} {libvirt.uri}")
    guest.libvirt = libvirt


def test_a_stock_host_refuses_a_restore_and_a_revert(host, libvirt, get_guest):
    guests = {name: get_guest(name) for name in ("named", "passthrough")}
    for name in guests:
        libvirt.virsh(f"'snapshot-create-as {name} offloaded; save {name} /job/{name}.save'")

    with use_stock_host(libvirt, stock_modules=True):
        for name in guests:
            assert STOCK_ERRORS[name] in get_virsh_error(libvirt, f"restore /job/{name}.save")
            # A revert uses the CPU as it was defined, so only the stream can refuse it.
            assert "load of" in get_virsh_error(libvirt, f"snapshot-revert {name} offloaded")

        # The control: the same features leak on this host, where nothing refuses them.
        config = GuestConfig(
            append="",
            memory_mib=128,
            qemu_arguments=["-cpu", FORCED_FEATURES],
            files=build_clearing_programs(),
        )
        with boot_linux(host, config) as control_guest:
            assert read_vulnerability(control_guest, "meltdown") == "Not affected"
            assert is_secret_readable(control_guest)
            assert measure_clearing(control_guest, "clearing syscall")["uncleared"]

    for name, guest in guests.items():
        libvirt.virsh(f"restore /job/{name}.save")
        assert_offloaded_and_protected(guest)
        try:
            libvirt.virsh(f"snapshot-revert {name} offloaded")
            assert_offloaded_and_protected(guest)
        finally:
            libvirt.virsh(f"snapshot-delete {name} offloaded --metadata", check=False)
