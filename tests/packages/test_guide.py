"""Run the commands of docs/operator.md verbatim on a clean Debian 13 host.

The tests are the guide's steps, so they run in order on one host. The fixture `installed_root` runs
the first step. $OTHER is a second clean host, without EPTI.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import guide
import pytest
from eptilab import clean_host, network
from eptilab.browser import launch_chromium, open_strict_page
from eptilab.guest import GuestConfig
from eptilab.libvirt_host import HOOK_PATH, QEMU_PATH
from eptilab.prometheus import run_prometheus
from eptilab.tunnel import forward_port
from playwright.sync_api import expect
from support.linux_guest import OOPS_PATTERN, is_secret_readable, write_secret

# apt and DKMS take minutes in the emulator.
TIMEOUT_SECONDS = 3600
OTHER_ASSIGNMENT = "OTHER=qemu+tcp://other/system\n"
# init_on_free=1 zeroes free pages, and QEMU sends no data for a zero page.
WEB_CONFIG = GuestConfig(memory_mib=128, append="pti=off init_on_free=1")


@pytest.fixture(scope="module")
def cluster(installed_root):
    """The primary host. Later tests add the attributes `other` and `guest`."""
    with (
        clean_host.create_disk(installed_root) as disk,
        clean_host.create_disk(clean_host.build_base_root()) as other_disk,
        # An emulator is killed when the thread that started it exits.
        ThreadPoolExecutor(2) as executor,
        ExitStack() as host_stack,
        ExitStack() as other_stack,
    ):
        yield SimpleNamespace(
            primary=host_stack.enter_context(clean_host.boot_disk(disk, "new")),
            disk=disk,
            other_disk=other_disk,
            executor=executor,
            host_stack=host_stack,
            other_stack=other_stack,
        )


def run_script(cluster, script, expected_status=0):
    result = cluster.primary.host.run(
        f"set -e\n{OTHER_ASSIGNMENT}{script}", TIMEOUT_SECONDS, check=False
    )
    print(f"# {script}\n{result.stdout}{result.stderr}")
    assert result.status == expected_status, result.stdout + result.stderr
    return result


def get_loaded_kvm_variant(cluster):
    """Return "epti" or "stock", according to the parameters of the loaded kvm_intel."""
    parameters = cluster.primary.host.run("ls /sys/module/kvm_intel/parameters").stdout.split()
    return "epti" if "epti" in parameters else "stock"


def test_check_reports_the_missing_modules(cluster):
    assert get_loaded_kvm_variant(cluster) == "stock"
    run_script(cluster, "systemctl is-active epti; aa-status --enabled")
    assert (
        "(no-modules)"
        in run_script(cluster, guide.get_script("Check the host"), expected_status=2).stdout
    )


def test_activation_is_refused_while_a_domain_runs(cluster):
    cluster.primary.define_empty_domain("tenant")
    cluster.primary.virsh("start tenant --paused")
    result = run_script(cluster, guide.get_commands("Activate the modules")[0], expected_status=1)
    assert "KVM is in use by tenant" in result.stderr
    assert get_loaded_kvm_variant(cluster) == "stock"
    cluster.primary.virsh("'destroy tenant; undefine tenant'")


def test_a_failed_activation_reloads_debians_modules(cluster):
    # Debian's module ignores this parameter, and EPTI's rejects its value.
    cluster.primary.write_file("/etc/modprobe.d/bad.conf", "options kvm_intel epti=sometimes\n")
    result = run_script(cluster, guide.get_commands("Activate the modules")[0], expected_status=1)
    run_script(cluster, "rm /etc/modprobe.d/bad.conf")
    assert "The stock modules are loaded" in result.stderr
    assert get_loaded_kvm_variant(cluster) == "stock"


def test_activation_loads_the_epti_modules(cluster):
    run_script(cluster, "modprobe kvmgt")
    result = run_script(cluster, guide.get_script("Activate the modules"))
    assert result.stdout.rstrip().endswith("Guests here can be safe from Meltdown.")
    assert get_loaded_kvm_variant(cluster) == "epti"
    run_script(cluster, "grep -q O /sys/module/kvmgt/taint")


def test_activation_persists_across_a_reboot(cluster):
    run_script(cluster, guide.get_script("Update the kernel"))
    cluster.host_stack.close()

    def boot_host(stack, disk_image, hostname):
        libvirt = stack.enter_context(clean_host.boot_disk(disk_image, hostname))
        libvirt.listen_on_tcp()
        return libvirt

    stacks, disks = (cluster.host_stack, cluster.other_stack), (cluster.disk, cluster.other_disk)
    cluster.primary, cluster.other = cluster.executor.map(
        boot_host, stacks, disks, ("new", "other")
    )
    hosts = {"new": cluster.primary.host, "other": cluster.other.host}
    cluster.other_stack.enter_context(network.joined(hosts))
    assert get_loaded_kvm_variant(cluster) == "epti"


def test_a_guest_is_protected_after_migration_to_the_host(cluster):
    guest = cluster.guest = cluster.other.define_linux_domain("web", WEB_CONFIG)
    guest.boot()
    write_secret(guest)
    guest.admit(cluster.primary)
    guest.start("while :; do ls / > /dev/null; done")
    assert is_secret_readable(guest), "control: the secret must leak on the stock host"

    output = run_script(cluster, guide.get_script("Migrate guests to the host")).stdout
    guest.libvirt = cluster.primary
    assert re.search(r"^web +auto +auto +protected", output, re.MULTILINE)
    assert not is_secret_readable(guest)
    apparmor_label = run_script(
        cluster, "cat /proc/$(pgrep -x qemu-system-x86)/attr/current"
    ).stdout
    assert apparmor_label == f"libvirt-{guest.uuid} (enforce)\n"


def test_dashboard_and_metrics_report_the_protected_guest(cluster):
    enable_command, serve_command = guide.get_commands("Monitor the guests")
    run_script(cluster, enable_command)
    host = cluster.primary.host
    dashboard_process = host.start(f"{OTHER_ASSIGNMENT}exec {serve_command}")
    try:
        assert dashboard_process.read_line(TIMEOUT_SECONDS) == "Serving http://127.0.0.1:8784/"
        with (
            forward_port(host, 8784) as dashboard_address,
            forward_port(host, 9784) as metrics_address,
            run_prometheus(metrics_address, interval_seconds=30) as prometheus,
            launch_chromium() as browser,
            open_strict_page(browser, f"http://{dashboard_address}/") as page,
        ):
            page.goto("vms")
            page.get_by_role("link", name="web").click()
            expect(page.locator("#meltdown .badge")).to_have_text("protected")
            protected_query = 'epti_domain_state{hazard="meltdown", state="protected"} == 1'
            (series,) = prometheus.wait_for(protected_query)
            assert series["uuid"] == cluster.guest.uuid
            assert prometheus.query('epti_host_next_boot{state="safe"} == 1')
    finally:
        dashboard_process.kill()


def test_the_history_group_can_report_the_protected_guest(cluster):
    command = "setpriv --reuid=nobody --regid=nogroup {} epti report web --until 9999-01-01 --json"
    # The daemon needs two polls and a write, which are 15 seconds apart.
    run_script(cluster, "sleep 45")
    # The time before the guest's arrival is unobserved.
    result = run_script(cluster, command.format("--groups=epti-history") + " --only meltdown", 3)
    report = json.loads(result.stdout)
    assert report["domains"][0]["hazards"]["meltdown"]["seconds"]["protected"] > 0
    assert report["hosts"][0]["versions"]["modules"].startswith("epti")
    result = run_script(cluster, command.format("--clear-groups"), expected_status=1)
    assert "requires root or the group epti-history" in result.stderr


def test_rollback_is_refused_while_a_domain_runs(cluster):
    assert (
        "KVM is in use by web"
        in run_script(cluster, guide.get_script("Roll back to stock KVM"), expected_status=1).stderr
    )
    assert not is_secret_readable(cluster.guest)


def test_drain_migrates_the_guest_to_the_other_host(cluster):
    run_script(cluster, guide.get_script("Drain the host"), expected_status=2)
    cluster.guest.libvirt = cluster.other
    assert cluster.primary.virsh("list --all --name").stdout.split() == []
    assert is_secret_readable(cluster.guest)
    assert not OOPS_PATTERN.search(cluster.guest.read_console())
    cluster.guest.remove()
    cluster.other_stack.close()


def test_rollback_loads_debians_modules(cluster):
    run_script(cluster, guide.get_script("Roll back to stock KVM"))
    assert get_loaded_kvm_variant(cluster) == "stock"
    result = run_script(cluster, "epti check --next-boot --json", expected_status=2)
    assert [issue["code"] for issue in json.loads(result.stdout)["lacks"]] == ["not-activated"]


def test_removal_restores_a_working_stock_host(cluster):
    # Activate first, so that the removal must roll back.
    run_script(cluster, guide.get_commands("Activate the modules")[0])
    run_script(cluster, guide.get_script("Remove the packages"))
    assert get_loaded_kvm_variant(cluster) == "stock"
    run_script(cluster, f"test ! -e {HOOK_PATH}")
    assert QEMU_PATH not in run_script(cluster, "dpkg --verify qemu-system-x86 || :").stdout
    run_script(cluster, "systemctl is-active epti epti-metrics", expected_status=4)
    with cluster.primary.boot("afterwards", WEB_CONFIG) as guest:
        write_secret(guest)
        assert is_secret_readable(guest)
