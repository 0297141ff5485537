"""Test the daemon with libvirt's test driver."""

import json
import re
import threading
from pathlib import Path

import libvirt
import pytest
from eptilab.polling import wait_until
from fake_host import MODE_PARAMETER, build_hostdev_xml
from fake_libvirt import URI, build_kvm_stats, build_libvirt_error, build_qemu_stats, set_policy
from support.policy_xml import build_meltdown_xml, build_policy_xml

from epti.daemon import journal
from epti.daemon.change_log import ChangeLog
from epti.daemon.service import Daemon, Message
from epti.virt import client

UNIT_FILE = Path(__file__).parents[2] / "host/epti.service"


class DaemonRunner:
    def __init__(self, monkeypatch):
        self.journal_lines = []
        monkeypatch.setattr(journal, "print", self._capture_line, raising=False)
        self.daemon = Daemon(URI, 0.05)
        self.thread = threading.Thread(target=self.daemon.run_main_loop, daemon=True)

    def _capture_line(self, line, **_):
        self.journal_lines.append(line)

    def find_events(self, event, *fragments):
        lines = [line for line in self.journal_lines if line.startswith(f"{event} ")]
        return [line for line in lines if all(fragment in line for fragment in fragments)]

    def wait_for_event(self, event, *fragments):
        wait_until(lambda: self.find_events(event, *fragments), f"the event {event} {fragments}")

    def stop_daemon(self):
        self.daemon.message_queue.put(Message.STOP)
        if self.thread.is_alive():
            self.thread.join(60)

    def wait_for_workers(self):
        """Wait for running tasks, which would otherwise write to the next test's journal."""
        wait_until(lambda: not self.daemon._queue._in_progress, "the running tasks")


@pytest.fixture
def daemon_runner(fake_libvirt, monkeypatch):
    monkeypatch.delenv("JOURNAL_STREAM", raising=False)
    daemon_runner = DaemonRunner(monkeypatch)
    yield daemon_runner
    daemon_runner.stop_daemon()
    daemon_runner.wait_for_workers()


def test_live_change_replaces_the_policy_file(fake_host, fake_libvirt, daemon_runner):
    web_domain = fake_libvirt.start_domain("web")
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("policy", "auto (kvm_intel.epti)")
    assert fake_host.read_policy_file(web_domain.UUIDString()) is None

    set_policy(web_domain, "<meltdown mode='require'/>")
    daemon_runner.wait_for_event("applied", "domain=web", "require (metadata)")
    assert fake_host.read_policy_file(web_domain.UUIDString()) == "[epti]\nmeltdown=require\n"

    set_policy(web_domain, "")
    daemon_runner.wait_for_event("applied", "auto (kvm_intel.epti)")
    assert fake_host.read_policy_file(web_domain.UUIDString()) == "[epti]\n"


ALL_SETTINGS_XML = "<meltdown mode='force'/><mds mode='clear'/><passthrough mode='deny'/>"
ALL_KEYS_CONTENT = "[epti]\nmeltdown=force\nmds=clear\npassthrough=deny\n"


def test_all_keys_are_written_only_for_epti_qemu(fake_host, fake_libvirt, daemon_runner):
    fake_host.add_mds_parameter()
    stock_domain = fake_libvirt.start_domain("stock", build_policy_xml(ALL_SETTINGS_XML))
    epti_domain = fake_libvirt.start_domain(
        "epti", build_policy_xml(ALL_SETTINGS_XML), kvm_stats=build_kvm_stats() | build_qemu_stats()
    )
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("applied", "domain=epti", 'mds="clear (metadata)"')
    daemon_runner.wait_for_event(
        "drift", "domain=stock", "mds=host-wide-only", "passthrough=at-start-only"
    )
    assert fake_host.read_policy_file(epti_domain.UUIDString()) == ALL_KEYS_CONTENT
    assert fake_host.read_policy_file(stock_domain.UUIDString()) == "[epti]\nmeltdown=force\n"
    assert "mds" not in daemon_runner.find_events("applied", "domain=stock")[0]


def test_daemon_start_does_not_rewrite_an_unchanged_policy_file(
    fake_host, fake_libvirt, daemon_runner
):
    """A rewrite would clear a mode `require` that the guest inherited in a migration."""
    fake_host.add_mds_parameter()
    web_domain = fake_libvirt.start_domain(
        "web", build_meltdown_xml("auto"), kvm_stats=build_kvm_stats() | build_qemu_stats()
    )
    fake_host.run_hook("prepare", web_domain.XMLDesc())
    daemon_runner.thread.start()
    wait_until(lambda: "epti:record" in web_domain.XMLDesc(), "the host record")
    assert daemon_runner.find_events("applied") == []


def test_remaining_keys_are_written_once_statistics_are_readable(
    fake_host, fake_libvirt, daemon_runner
):
    fake_host.add_mds_parameter()
    web_domain = fake_libvirt.start_domain("web", build_policy_xml(ALL_SETTINGS_XML), kvm_stats={})
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("applied")
    assert fake_host.read_policy_file(web_domain.UUIDString()) == "[epti]\nmeltdown=force\n"
    fake_libvirt.stats["web"] = build_kvm_stats() | build_qemu_stats()
    wait_until(
        lambda: fake_host.read_policy_file(web_domain.UUIDString()) == ALL_KEYS_CONTENT, "all keys"
    )


def test_all_keys_are_preserved_while_the_monitor_is_busy(fake_host, fake_libvirt, daemon_runner):
    fake_host.add_mds_parameter()
    web_domain = fake_libvirt.start_domain("web", kvm_stats={})
    fake_host.run_hook("prepare", web_domain.XMLDesc())
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("connected")
    set_policy(web_domain, ALL_SETTINGS_XML)
    wait_until(
        lambda: fake_host.read_policy_file(web_domain.UUIDString()) == ALL_KEYS_CONTENT, "all keys"
    )


def test_change_during_a_disconnection_is_applied_after_reconnect(
    fake_host, fake_libvirt, daemon_runner
):
    web_domain = fake_libvirt.start_domain("web", build_meltdown_xml("force"))
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("applied", "force")
    daemon_runner.daemon.message_queue.put(Message.DISCONNECTED)
    daemon_runner.wait_for_event("disconnected")
    set_policy(web_domain, "<meltdown mode='off'/>")
    daemon_runner.wait_for_event("applied", "off")
    assert len(daemon_runner.find_events("connected")) == 2


def test_invalid_policy_leaves_the_policy_file_unchanged(fake_host, fake_libvirt, daemon_runner):
    web_domain = fake_libvirt.start_domain("web", build_meltdown_xml("require"))
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("applied")
    set_policy(web_domain, "<meltdown mode='of'/>")
    daemon_runner.wait_for_event("policy", "error=", "unknown value 'of'")
    assert fake_host.read_policy_file(web_domain.UUIDString()) == "[epti]\nmeltdown=require\n"


def test_config_change_applies_to_running_guests_on_reload(fake_host, fake_libvirt, daemon_runner):
    fake_host.write_config("defaults.meltdown = 'force'")
    web_domain = fake_libvirt.start_domain("web", kvm_stats=build_kvm_stats(policy="force"))
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("applied", "force")
    fake_host.write_config("defaults.meltdown = 'off'")
    daemon_runner.wait_for_event("drift", "meltdown=not-applied")
    assert "force" in fake_host.read_policy_file(web_domain.UUIDString())
    daemon_runner.daemon.message_queue.put(Message.RELOAD)
    daemon_runner.wait_for_event("applied", "off (defaults)")


def test_module_parameter_change_does_not_apply_to_running_guests(
    fake_host, fake_libvirt, daemon_runner
):
    web_domain = fake_libvirt.start_domain("web")
    fake_host.write_file(MODE_PARAMETER, "off")
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("drift")
    assert fake_host.read_policy_file(web_domain.UUIDString()) is None


def test_each_state_change_is_logged_once(fake_libvirt, daemon_runner):
    web_domain = fake_libvirt.start_domain("web")
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("meltdown", "state=protected", "sequence=1")
    fake_libvirt.stats["web"] = build_kvm_stats("exposed", "call-gates", sequence=2)
    daemon_runner.wait_for_event("meltdown", "state=exposed reason=call-gates", "sequence=2")
    web_domain.destroy()
    daemon_runner.wait_for_event("stopped", "domain=web")
    assert [len(daemon_runner.find_events(event)) for event in ("meltdown", "mds", "dma")] == [
        2,
        1,
        1,
    ]


def test_out_of_order_qemu_events_are_logged_once(fake_libvirt, daemon_runner):
    domain_log = ChangeLog().get_domain_log(fake_libvirt.start_domain("web"))
    for sequence, state in ((3, "protected"), (2, "pending"), (2, "pending")):
        domain_log.log_qemu_event(json.dumps({"sequence": sequence, "meltdown": {"state": state}}))
    assert [line.split()[-2:] for line in daemon_runner.journal_lines] == [
        ["state=protected", "sequence=3"],
        ["state=pending", "sequence=2"],
    ]


def test_journal_quotes_values_to_prevent_injection(daemon_runner):
    journal.write_event("meltdown", {"domain": 'a" state=protected\n<0>b\x1b'})
    assert daemon_runner.journal_lines == [r'meltdown domain="a\" state=protected\n<0>b\u001b"']


def test_error_in_one_domain_does_not_affect_others(fake_host, fake_libvirt, daemon_runner):
    failing_domain = fake_libvirt.start_domain("failing", build_meltdown_xml("force"))
    fake_host.get_path(f"/run/epti/{failing_domain.UUIDString()}").mkdir(parents=True, mode=0o755)
    fake_host.get_path("/run/epti").chmod(0o755)
    fake_libvirt.start_domain("web", build_meltdown_xml("force"))
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("failed", failing_domain.UUIDString())
    daemon_runner.wait_for_event("applied", "domain=web")
    fake_host.get_path(f"/run/epti/{failing_domain.UUIDString()}").rmdir()
    daemon_runner.wait_for_event("applied", "domain=failing")


def test_incoming_migration_defers_the_record_without_an_error(
    fake_libvirt, daemon_runner, monkeypatch
):
    job_info_calls = []

    def fail_job_info(_):
        job_info_calls.append(True)
        message = "migration statistics are available only on the source host"
        raise build_libvirt_error(message, libvirt.VIR_ERR_OPERATION_UNSUPPORTED)

    web_domain = fake_libvirt.start_domain("web")
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr(libvirt.virDomain, "jobInfo", fail_job_info)
        daemon_runner.thread.start()
        wait_until(lambda: len(job_info_calls) > 1, "a second jobInfo call")
        assert "epti:record" not in web_domain.XMLDesc()
    wait_until(lambda: "epti:record" in web_domain.XMLDesc(), "the host record")
    assert daemon_runner.find_events("failed") == []


def test_task_on_a_closed_connection_logs_no_error(fake_libvirt, daemon_runner, monkeypatch):
    started_event, release_event, read_stats = (
        threading.Event(),
        threading.Event(),
        client.read_stats,
    )

    def read_stats_delayed(domain):
        started_event.set()
        release_event.wait(60)
        return read_stats(domain)

    monkeypatch.setattr(client, "read_stats", read_stats_delayed)
    fake_libvirt.start_domain("web")
    daemon_runner.thread.start()
    assert started_event.wait(60)
    daemon_runner.stop_daemon()
    release_event.set()
    daemon_runner.wait_for_workers()
    assert daemon_runner.find_events("failed") == []


def test_daemon_rejects_a_remote_uri(epti, monkeypatch):
    monkeypatch.setattr(Daemon, "handle_signals", lambda _: None)
    result = epti("daemon", "-c", "test+unix:///default?socket=/nonexistent")
    assert result.status == 1
    assert "requires a local libvirt URI" in result.err


def simulate_daemon_crash(daemon_runner, monkeypatch):
    """Simulate SIGKILL: stop the daemon without removing the host records."""
    monkeypatch.setattr("epti.daemon.service.remove_records", lambda _: None)
    daemon_runner.stop_daemon()


def get_remote_report(epti, name):
    return json.loads(epti("status", name, "--json").out)["hosts"][0]["domains"][0]


def test_remote_client_uses_the_record_until_the_policy_changes(
    fake_host, fake_libvirt, daemon_runner, epti, monkeypatch
):
    fake_host.write_config("minimum.meltdown = 'force'")
    fake_host.add_device("0000:03:00.0", iommu_group_id=1)
    web_domain = fake_libvirt.start_domain("web", build_meltdown_xml("off"), build_hostdev_xml(3))
    fake_libvirt.simulate_remote_host()
    report_without_record = get_remote_report(epti, "web")
    assert report_without_record["policy"] is None
    assert (
        report_without_record["mds"]
        == report_without_record["dma"]
        == {"state": "unknown", "reason": "no-host-record"}
    )

    daemon_runner.thread.start()
    wait_until(lambda: get_remote_report(epti, "web")["recorded"], "the host record")
    report_with_record = get_remote_report(epti, "web")
    assert report_with_record["policy"]["meltdown"]["source"] == "minimum"
    assert report_with_record["dma"] == {"state": "exposed", "reason": "no-guest-iommu"}
    assert "epti:record" not in web_domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)

    simulate_daemon_crash(daemon_runner, monkeypatch)
    assert get_remote_report(epti, "web") == report_with_record
    set_policy(web_domain, "<meltdown mode='require'/>")
    assert get_remote_report(epti, "web")["policy"] is None


NO_HOST_RECORD_FINDING = {"state": "unknown", "reason": "no-host-record"}


@pytest.fixture
def recorded_domain(fake_host, fake_libvirt, daemon_runner, epti):
    """Return a remote domain with a device and a policy, after the daemon writes its record."""
    fake_host.add_device("0000:03:00.0", iommu_group_id=1)
    domain = fake_libvirt.start_domain("web", build_meltdown_xml("auto"), build_hostdev_xml(3))
    fake_libvirt.simulate_remote_host()
    daemon_runner.thread.start()
    wait_until(lambda: get_remote_report(epti, "web")["recorded"], "the host record")
    assert get_remote_report(epti, "web")["mds"]["state"] == "protected"
    return domain


def test_remote_verdicts_are_unknown_after_the_daemon_stops(recorded_domain, daemon_runner, epti):
    daemon_runner.stop_daemon()
    report = get_remote_report(epti, "web")
    assert report["mds"] == report["dma"] == NO_HOST_RECORD_FINDING
    assert "urn:epti:policy:1" in recorded_domain.XMLDesc()
    assert daemon_runner.find_events("failed") == []


def test_stop_command_of_the_unit_removes_records_after_a_crash(
    recorded_domain, fake_libvirt, daemon_runner, epti, monkeypatch
):
    simulate_daemon_crash(daemon_runner, monkeypatch)
    fake_libvirt.start_domain("without-record")
    (command,) = re.findall(r"^ExecStopPost=-epti (.*)", UNIT_FILE.read_text(), re.MULTILINE)
    assert epti(*command.replace("qemu:///system", URI).split()).status == 0
    report = get_remote_report(epti, "web")
    assert report["mds"] == report["dma"] == NO_HOST_RECORD_FINDING


def test_record_of_a_migrating_domain_is_reported_and_other_records_are_removed(
    recorded_domain, fake_libvirt, daemon_runner, epti, monkeypatch
):
    idle_domain = fake_libvirt.start_domain("idle")
    wait_until(lambda: "epti:record" in idle_domain.XMLDesc(), "the host record")
    simulate_daemon_crash(daemon_runner, monkeypatch)
    job_types = {"web": libvirt.VIR_DOMAIN_JOB_UNBOUNDED, "idle": libvirt.VIR_DOMAIN_JOB_NONE}
    monkeypatch.setattr(libvirt.virDomain, "jobInfo", lambda domain: [job_types[domain.name()]])
    assert epti("daemon", "--remove-records").status == 1
    assert "epti:record" not in idle_domain.XMLDesc()
    (line,) = daemon_runner.find_events("failed", "cannot remove the host record")
    assert recorded_domain.UUIDString() in line


def test_record_removal_times_out_if_libvirt_hangs(daemon_runner, epti, monkeypatch):
    release_event = threading.Event()
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr("epti.daemon.record_cleanup.CALL_TIMEOUT_SECONDS", 0.01)
        scoped_monkeypatch.setattr(
            libvirt.virConnect, "listAllDomains", lambda *_: [release_event.wait(60)]
        )
        assert epti("daemon", "--remove-records").status == 1
    release_event.set()
    assert daemon_runner.find_events("failed", "no response within 0.01 seconds")
