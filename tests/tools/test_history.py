"""Test which time the daemon's history claims, and how it is stored."""

import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
from itertools import pairwise

import libvirt
import pytest
from eptilab.polling import wait_until
from fake_libvirt import build_kvm_stats
from history_helpers import DAY_SECONDS, FakeClock, RecordedHost, build_context
from test_daemon import daemon_runner  # noqa: F401

from epti import __version__
from epti.daemon.history_log import HistoryLog
from epti.evidence import recorder, store
from epti.evidence.history import Query


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch)


@pytest.fixture
def host(clock, fake_host):
    return RecordedHost(clock, fake_host.get_path(store.DATABASE_PATH))


@pytest.mark.parametrize(
    ("last_poll", "expected"),
    [
        ({"delay_seconds": 60}, [(0, 70, "protected")]),
        ({"delay_seconds": 61}, [(0, 10, "protected")]),
        ({"delay_seconds": 5, "sequence": 3}, [(0, 10, "protected")]),
        ({"delay_seconds": 5, "domain_id": 2}, [(0, 10, "protected")]),
        ({"delay_seconds": 5, "project": "other"}, [(0, 10, "protected")]),
        ({"delay_seconds": 5, "sequence": 2, "state": "protected-slow"}, [(0, 15, "protected")]),
        ({"delay_seconds": 5, "sequence": 2, "state": "unknown"}, [(0, 10, "protected")]),
        (
            {"delay_seconds": 5, "sequence": 2, "state": "exposed"},
            [(0, 10, "protected"), (15, 15.001, "exposed")],
        ),
    ],
)
def test_time_between_polls_is_claimed_only_without_an_unseen_change(host, last_poll, expected):
    host.poll_domain(0)
    host.poll_domain(10)
    host.poll_domain(**last_poll)
    host.save_spans()
    assert host.read_observed() == expected


def test_events_show_an_exposure_between_two_polls(host):
    host.poll_domain(0)
    host.poll_domain(10)
    host.send_event(1, "exposed", 2)
    host.send_event(2, "protected", 3)
    host.poll_domain(1, "exposed", sequence=2)
    host.poll_domain(1, sequence=3)
    host.save_spans()
    assert host.read_observed() == [(0, 10, "protected"), (11, 15, "exposed")]


def test_slow_read_shortens_a_safe_span_at_both_ends(host):
    for read_times_ms in ((0, 5000), (20_000, 30_000)):
        host.clock.boot_clock_ms = read_times_ms[1]
        verdicts = {"meltdown": ("protected", "none")}
        host.recorder.record_poll(build_context(), 1, verdicts, 1, read_times_ms)
    host.save_spans()
    assert host.read_observed() == [(5, 20, "protected")]


@pytest.mark.parametrize("seed", range(5))
def test_safe_time_is_never_claimed_for_an_exposure_when_events_are_lost(host, seed):
    generator, state, sequence, exposed_seconds = random.Random(seed), "protected", 1, set()
    for second in range(1, 600):
        host.clock.advance_time(1)
        if generator.random() < 0.15:
            state, sequence = generator.choice(["protected", "pending", "exposed"]), sequence + 1
            if generator.random() < 0.5:
                host.send_event(0, state, sequence)
        if generator.random() < 0.2:
            host.poll_domain(0, state, sequence)
        if state == "exposed":
            exposed_seconds.add(second)
    host.save_spans()
    for hazard in recorder.KVM_HAZARDS:
        safe_intervals = [row for row in host.read_observed(hazard) if row[2] != "exposed"]
        assert sum(end - start for start, end, _ in safe_intervals) > 100
        for start, end, _ in safe_intervals:
            assert not [second for second in exposed_seconds if start <= second < end]


def test_device_event_interrupts_only_the_dma_span(host):
    host.poll_domain(0)
    host.recorder.interrupt_track(build_context().uuid, "dma")
    host.poll_domain(10)
    host.poll_domain(10)
    host.save_spans()
    assert host.read_observed("dma") == [(10, 20, "protected")]
    assert host.read_observed() == [(0, 20, "protected")]


def test_restart_loses_only_unsaved_time(host):
    host.poll_domain(0)
    host.poll_domain(10)
    host.save_spans()
    host.poll_domain(10)
    host.recorder = recorder.Recorder()
    host.poll_domain(5)
    host.poll_domain(5)
    host.save_spans()
    assert host.read_observed() == [(0, 10, "protected"), (25, 30, "protected")]


@pytest.mark.parametrize("step_seconds", [30, 1000 * DAY_SECONDS, -1000 * DAY_SECONDS])
def test_temporarily_wrong_clock_claims_no_wrong_time_and_deletes_nothing(host, step_seconds):
    host.poll_domain(0)
    host.poll_domain(60)
    host.clock.step_wall_clock(step_seconds)
    host.poll_domain(10)
    host.poll_domain(10)
    host.save_spans()
    store.delete_expired_spans(host.database_path)
    host.clock.step_wall_clock(-step_seconds)
    host.poll_domain(10)
    host.poll_domain(15)
    host.save_spans()
    assert host.read_observed() == [(0, 60, "protected"), (90, 105, "protected")]


def test_exposure_is_retained_from_a_wrong_clock(host):
    host.poll_domain(0)
    host.poll_domain(60)
    host.clock.step_wall_clock(-50)
    host.poll_domain(10, "exposed")
    host.poll_domain(10, "exposed")
    host.save_spans()
    assert host.read_observed() == [
        (0, 20, "protected"),
        (20, 30, "exposed"),
        (30, 60, "protected"),
    ]


def test_spans_expire_after_the_retention_period(host):
    for name, delay_days in (("old", 0), ("recent", 2)):
        host.poll_domain(delay_days * DAY_SECONDS, name=name)
        host.save_spans()
    host.clock.advance_time((store.RETENTION_DAYS - 1) * DAY_SECONDS)
    host.save_spans()
    store.delete_expired_spans(host.database_path)
    spans = store.read_spans(host.database_path, Query())
    assert {span.context.name for span in spans} == {"recent"}
    assert (
        sqlite3.connect(host.database_path).execute("SELECT * FROM contexts").fetchall()[1:] == []
    )


def test_frequent_changes_are_merged_without_hiding_an_exposure(host):
    host.poll_domain(0)
    for sequence in range(2, 2000):
        state = "exposed" if sequence == 1000 else ("protected", "protected-slow")[sequence % 2]
        host.poll_domain(1, state, sequence)
    for _ in range(30):
        host.poll_domain(60, sequence=2000)
    host.save_spans()
    intervals = host.read_observed()
    assert len(intervals) < recorder.SPAN_BURST + 10
    assert [state for start, end, state in intervals if start <= 999 < end] == ["exposed"]
    assert intervals[-1][2] == "protected"
    assert all(first[1] <= second[0] for first, second in pairwise(intervals))


@pytest.fixture
def history_log(host):
    history_log = HistoryLog(15)
    host.recorder = history_log.recorder
    host.poll_domain(0)
    host.poll_domain(10)
    history_log.write_history()
    return history_log


def test_full_database_keeps_spans_in_memory_until_there_is_space(
    host, history_log, monkeypatch, capsys
):
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr(store, "MAX_DATABASE_BYTES", host.database_path.stat().st_size)
        for index in range(100):
            host.poll_domain(0, name=f"guest-{index}")
        for _ in range(2):
            host.poll_domain(10)
            history_log.write_history()
    assert capsys.readouterr().err.count("database or disk is full") == 1
    assert host.read_observed() == [(0, 10, "protected")]
    history_log.write_history()
    assert host.read_observed() == [(0, 30, "protected")]
    assert "error=none" in capsys.readouterr().err


def test_corrupt_database_is_renamed_and_replaced(host, history_log):
    host.database_path.write_bytes(b"corrupt" * 1000)
    host.poll_domain(10)
    history_log.write_history()
    assert host.read_observed() == [(0, 20, "protected")]
    (renamed_path,) = host.database_path.parent.glob("*.corrupt-*")
    assert renamed_path.read_bytes() == b"corrupt" * 1000


def test_sigkill_during_a_write_loses_no_stored_span(host, history_log):
    script = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.execute("PRAGMA cache_size = 1")
database.execute("UPDATE spans SET reason = zeroblob(100000)")
os.kill(os.getpid(), 9)
"""
    process = subprocess.run([sys.executable, "-Sc", script, host.database_path], check=False)
    assert process.returncode == -signal.SIGKILL
    assert list(host.database_path.parent.glob("*-journal"))
    HistoryLog(15).write_history()
    assert host.read_observed() == [(0, 10, "protected")]


def test_history_is_not_readable_by_other_users(host, history_log):
    assert host.database_path.parent.stat().st_mode & 0o007 == 0


def read_stored_spans(fake_host):
    path = fake_host.get_path(store.DATABASE_PATH)
    return store.read_spans(path, Query()) if path.exists() else []


def test_daemon_stores_the_history_that_report_reads(fake_host, fake_libvirt, daemon_runner, epti):  # noqa: F811
    def has_span(state):
        return any(
            (span.hazard, span.state) == ("meltdown", state) and span.end_ms > span.start_ms
            for span in read_stored_spans(fake_host)
        )

    nova_xml = (
        "<instance xmlns='http://openstack.org/xmlns/libvirt/nova/1.1'><name>shop</name>"
        "<owner><project uuid='1234'>acme</project></owner></instance>"
    )
    fake_host.write_file("/sys/module/kvm_intel/version", "9.9")
    domain = fake_libvirt.start_domain("web", nova_xml)
    daemon_runner.thread.start()
    wait_until(lambda: has_span("protected"), "a protected span")
    event = {"sequence": 2, "meltdown": {"state": "exposed", "reason": "policy-off"}}
    daemon_runner.daemon._handle_state_event(None, domain, "", 0, 0, json.dumps(event), None)
    fake_libvirt.stats["web"] = build_kvm_stats("exposed", "call-gates", sequence=3)
    wait_until(lambda: has_span("exposed"), "an exposed span")
    domain.destroy()
    daemon_runner.wait_for_event("stopped")
    daemon_runner.stop_daemon()
    assert "policy-off" in {span.reason for span in read_stored_spans(fake_host)}

    result = epti("report", "shop", "--project", "acme", "--until", "9999-01-01", "--json")
    report = json.loads(result.out)
    assert (result.status, report["project_id"]) == (2, "1234")
    assert report["hosts"][0]["name"] == fake_libvirt.connection.getHostname()
    assert report["hosts"][0]["versions"] == {
        "epti": __version__,
        "modules": "epti 9.9",
        "qemu": "epti",
        "kernel": os.uname().release,
    }
    intervals = report["domains"][0]["hazards"]["meltdown"]["intervals"]
    assert [interval["reason"] for interval in intervals[-2:]] == ["call-gates", "after-stop"]


def test_source_of_a_postcopy_migration_is_not_recorded(fake_host, fake_libvirt, daemon_runner):  # noqa: F811
    paused_state = {
        "state.state": libvirt.VIR_DOMAIN_PAUSED,
        "state.reason": libvirt.VIR_DOMAIN_PAUSED_POSTCOPY,
    }
    fake_libvirt.start_domain("source", kvm_stats=build_kvm_stats() | paused_state)
    fake_libvirt.start_domain("web")
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("meltdown", "domain=source")
    wait_until(lambda: read_stored_spans(fake_host), "a span")
    daemon_runner.stop_daemon()
    assert {span.context.name for span in read_stored_spans(fake_host)} == {"web"}
