"""Test `epti migrate` and `epti host drain`, with fake libvirt connections."""

import json
import threading
from contextlib import nullcontext
from types import SimpleNamespace
from uuid import NAMESPACE_OID, uuid5

import libvirt
import pytest
from fake_libvirt import build_libvirt_error
from test_migration_plan import GUEST_STATUSES, HOST_READINESS

from epti.cli.commands import drain, migrate
from epti.core.model import Reason, State, Status
from epti.migration import job
from epti.migration.host import Host

RUNNING_STATE = [libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_RUNNING_BOOTED]
NOVA_METADATA_TEMPLATE = "<n:instance xmlns:n='http://openstack.org/xmlns/libvirt/nova/{}'/>"
QEMU_REFUSALS = [
    "EPTI cannot protect the incoming guest (guest-32bit), and meltdown=require would pause it",
    "The incoming guest requires EPTI: the policy here is off",
]


class FakeDomain:
    """A fake virDomain. If `converges` is false, its migration ends only on postcopy or abort.

    `statuses` holds the results of the next status reads. A migration replaces `statuses` with
    `destination_statuses`.
    """

    def __init__(self, host, name, memory_mib=1024, converges=True, error=None, metadata=""):
        self.host, self._name, self.memory_mib = host, name, memory_mib
        self.converges, self.error, self.metadata_xml = converges, error, metadata
        self.statuses, self.destination_statuses = (
            [GUEST_STATUSES["protected"]],
            [GUEST_STATUSES["protected"]],
        )
        self.domain_state, self.flags, self.job_ended_event = RUNNING_STATE, None, threading.Event()
        host.domains.append(self)

    def __getattr__(self, method_name):
        return_values = {
            "name": self._name,
            "UUIDString": str(uuid5(NAMESPACE_OID, self._name)),
            "XMLDesc": f"<domain><currentMemory>{self.memory_mib << 10}</currentMemory>"
            f"<metadata>{self.metadata_xml}</metadata></domain>",
            "connect": self.host,
            "state": self.domain_state,
            "isActive": True,
            "isPersistent": True,
            "autostart": False,
            "jobStats": {"type": libvirt.VIR_DOMAIN_JOB_NONE}
            if self.flags is None or self.job_ended_event.is_set()
            else {
                "operation": libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT,
                "memory_iteration": 2,
            },
        }
        actions = {"abortJob": self.abort_job, "migrateStartPostCopy": self.job_ended_event.set}
        return (actions | {"migrate3": self.migrate_to}).get(
            method_name, lambda: return_values[method_name]
        )

    def metadata(self, metadata_type, namespace):
        if namespace not in self.metadata_xml:
            raise build_libvirt_error("no metadata", libvirt.VIR_ERR_NO_DOMAIN_METADATA)
        return self.metadata_xml

    def abort_job(self):
        self.error = "aborted"
        self.job_ended_event.set()

    def migrate_to(self, destination, parameters, flags):
        self.flags = flags
        assert self.converges or self.job_ended_event.wait(30)
        self.job_ended_event.set()
        if error := self.error or destination.refusal_message:
            raise build_libvirt_error(error)
        self.host.completion_callback(None, None, {"downtime": 900, "downtime_net": 40}, None)
        self.host.domains.remove(self)
        self.host, self.statuses = destination, self.destination_statuses
        destination.domains.append(self)


class FakeMigrationHost(Host):
    """A Host that also acts as its own fake libvirt connection."""

    def __init__(self, uri, readiness, memory_mib):
        super().__init__(uri, self)
        self.uuid, self.domains, self.is_alive = uri, [], True
        self.refusal_message = None
        self.check_readiness = lambda guest: readiness
        self.get_available_memory_kib = lambda: memory_mib << 10
        self.isAlive = lambda: self.is_alive
        self.getURI = self.getHostname = lambda: uri
        self.lookupByName = self.lookupByUUIDString = self.lookup_domain
        self.domainEventRegisterAny = self.register_event_callback
        self.domainEventDeregisterAny = lambda callback_id: None
        self.listAllDomains = lambda list_flags=libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE: (
            list(self.domains) if list_flags == libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE else []
        )

    def register_event_callback(self, domain, event_id, callback, opaque):
        if event_id == libvirt.VIR_DOMAIN_EVENT_ID_JOB_COMPLETED:
            self.completion_callback = callback

    def lookup_domain(self, name_or_uuid):
        for domain in self.domains:
            if name_or_uuid in (domain.name(), domain.UUIDString()):
                return domain
        raise build_libvirt_error("no domain", libvirt.VIR_ERR_NO_DOMAIN)

    def get_status(self, domain):
        return domain.statuses.pop(0) if len(domain.statuses) > 1 else domain.statuses[0]


@pytest.fixture
def hosts(monkeypatch):
    host_specs = {
        "source": ("ready", 0),
        "small": ("ready", 3000),
        "large": ("ready", 4000),
        "stock": ("stock", 99000),
        "strict": ("require", 8000),
    }
    hosts = {
        uri: FakeMigrationHost(uri, HOST_READINESS[readiness_key], memory_mib)
        for uri, (readiness_key, memory_mib) in host_specs.items()
    }
    for command in (drain, migrate):
        monkeypatch.setattr(command, "open_host", lambda uri: nullcontext(hosts[uri]))
    monkeypatch.setattr(job, "POLL_SECONDS", 0.001)
    monkeypatch.setenv("LIBVIRT_DEFAULT_URI", "source")
    return SimpleNamespace(**hosts)


def test_migrate_waits_for_the_fast_path_and_reports_timings(hosts, epti):
    warming_up_status = Status(State.PROTECTED_SLOW, Reason.WARMING_UP)
    FakeDomain(hosts.source, "web").destination_statuses[:0] = [
        GUEST_STATUSES["pending"],
        warming_up_status,
    ]
    result = epti("migrate", "web", "large", "--json")
    report = json.loads(result.out)
    assert (result.status, report["after"]["state"], report["downtime_ms"]) == (0, "protected", 900)
    assert report["time_to_protected_ms"] >= 100
    assert result.err == ""


@pytest.mark.parametrize(
    ("destination_status", "expected_exit_status"),
    [
        (GUEST_STATUSES["pending"], 3),
        (GUEST_STATUSES["unknown"], 3),
        (GUEST_STATUSES["32-bit"], 2),
        (GUEST_STATUSES["slow"], 0),
        (Status(State.BLOCKED, Reason.GUEST_32BIT), 1),
    ],
)
def test_exit_status_reflects_the_observed_destination_status(
    hosts, epti, destination_status, expected_exit_status
):
    FakeDomain(hosts.source, "web").destination_statuses = [destination_status]
    result = epti("migrate", "web", "large", "--wait", 0.01)
    assert (result.status, f"moved to large: {destination_status}" in result.out) == (
        expected_exit_status,
        True,
    )


def test_kpti_guest_is_reported_as_not_needed_on_a_stock_host(hosts, epti):
    web_domain = FakeDomain(hosts.source, "web")
    web_domain.statuses, web_domain.destination_statuses = (
        [GUEST_STATUSES["kpti"]],
        [GUEST_STATUSES["on-stock"]],
    )
    result = epti("migrate", "web", "stock")
    assert (result.status, "not-needed (guest-kpti)" in result.out) == (0, True)


def test_non_converging_migration_is_aborted_or_switches_to_postcopy(hosts, epti):
    FakeDomain(hosts.source, "web", converges=False)
    result = epti("migrate", "web", "large", "--timeout", 0.01)
    assert (result.status, "it stays on the source, protected" in result.out) == (1, True)

    db_domain = FakeDomain(hosts.source, "db", converges=False)
    assert epti("migrate", "db", "large", "--postcopy").status == 0
    assert db_domain.flags & libvirt.VIR_MIGRATE_POSTCOPY
    assert db_domain.flags & libvirt.VIR_MIGRATE_UNDEFINE_SOURCE


@pytest.mark.parametrize(
    ("pause_reason", "expected_remedy"),
    [
        (libvirt.VIR_DOMAIN_PAUSED_MIGRATION, "virsh resume"),
        (libvirt.VIR_DOMAIN_PAUSED_POSTCOPY_FAILED, "--postcopy-resume"),
    ],
)
def test_guest_with_an_interrupted_migration_is_not_migrated(
    hosts, epti, pause_reason, expected_remedy
):
    web_domain = FakeDomain(hosts.source, "web")
    web_domain.domain_state = [libvirt.VIR_DOMAIN_PAUSED, pause_reason]
    for command in (["migrate", "web", "large"], ["host", "drain", "--to", "large"]):
        result = epti(*command)
        assert (result.status, expected_remedy in result.out, web_domain.flags) == (1, True, None)


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_drain_distributes_guests_over_safe_hosts_by_free_memory(hosts, epti, options):
    for name in "abcd":
        FakeDomain(hosts.source, name, memory_mib=1800)
    result = epti("host", "drain", "--to", "stock", "small", "--to", "large", "--json", *options)
    guests = json.loads(result.out)["guests"]
    assert [guest["destination"] for guest in guests] == ["large", "small", "large", "stock"]
    assert (result.status, guests[-1]["obstacle"]["code"]) == (1, "would-be-exposed")
    assert len(hosts.source.domains) == (4 if options else 1)


def test_drain_continues_after_a_failure_and_skips_an_unreachable_host(hosts, epti):
    FakeDomain(hosts.source, "a", error="no such disk")
    FakeDomain(hosts.source, "b", memory_mib=3500)
    FakeDomain(hosts.source, "c")
    hosts.large.is_alive = False
    result = epti("host", "drain", "--to", "small", "large")
    assert result.status == 1
    for expected_text in (
        "no such disk",
        "requires 3628 MiB",
        "c: moved to small",
        "on source: a, b",
    ):
        assert expected_text in result.out


def test_drain_reports_results_after_the_source_connection_fails(hosts, epti):
    FakeDomain(hosts.source, "web")
    list_domains = hosts.source.listAllDomains

    def list_domains_until_migration(list_flags):
        if hosts.large.domains:
            raise build_libvirt_error("connection reset")
        return list_domains(list_flags)

    hosts.source.listAllDomains = list_domains_until_migration
    result = epti("host", "drain", "--to", "large", "--json")
    document = json.loads(result.out)
    assert [guest["destination"] for guest in document["guests"]] == ["large"]
    assert document["error"] == "cannot list the guests of source: connection reset"
    assert (result.status, result.err) == (1, f"epti: {document['error']}\n")


def run_drain(epti, *arguments):
    """Return the exit status, and each guest's blocker code, or its result if it has none."""
    result = epti("host", "drain", "--json", "--wait", 0, "--to", *arguments)
    return result.status, [
        guest["obstacle"]["code"] if guest["obstacle"] else guest["result"]
        for guest in json.loads(result.out)["guests"]
    ]


@pytest.mark.parametrize(
    ("guest_key", "destination", "expected_exit_status", "expected_text"),
    [
        ("protected", "strict", 0, "would move to strict: safe; it is protected on the source"),
        ("on-stock", "large", 3, "would move to large: unverified; detection has not completed"),
        ("on-stock", "strict", 3, "refuses or pauses a guest that it cannot protect"),
        ("32-bit", "large", 2, "large: exposed; it is exposed (guest-32bit) on the source"),
        ("32-bit", "strict", 1, "require would pause the guest: it is exposed (guest-32bit)"),
    ],
)
def test_dry_run_prints_the_evidence_for_its_prediction(
    hosts, epti, guest_key, destination, expected_exit_status, expected_text
):
    FakeDomain(hosts.source, "web").statuses = [GUEST_STATUSES[guest_key]]
    result = epti("migrate", "web", destination, "--dry-run")
    assert expected_text in result.out
    assert (result.status, "safe" in result.out) == (
        expected_exit_status,
        expected_exit_status == 0,
    )


@pytest.mark.parametrize(
    ("guest_key", "arguments", "expected_postcopy"),
    [
        ("on-stock", ["strict"], False),
        ("on-stock", ["strict", "--allow-blocked"], True),
        ("on-stock", ["large"], True),
        ("protected", ["strict"], True),
    ],
)
def test_postcopy_is_disabled_if_require_may_pause_the_guest(
    hosts, epti, guest_key, arguments, expected_postcopy
):
    web_domain = FakeDomain(hosts.source, "web")
    web_domain.statuses = [GUEST_STATUSES[guest_key]]
    result = epti("migrate", "web", *arguments, "--postcopy")
    assert (result.status, bool(web_domain.flags & libvirt.VIR_MIGRATE_POSTCOPY)) == (
        0,
        expected_postcopy,
    )
    assert ("(precopy-only)" in result.out) != expected_postcopy


@pytest.mark.parametrize("pending_read_count", [0, 1], ids=["immediately", "after --wait"])
def test_drain_stops_if_a_migrated_guest_is_blocked(hosts, epti, pending_read_count):
    domains = [FakeDomain(hosts.source, name) for name in "abcd"]
    domains[1].destination_statuses = [GUEST_STATUSES["pending"]] * pending_read_count + [
        GUEST_STATUSES["blocked"]
    ]
    assert run_drain(epti, "strict") == (1, ["moved", "moved", "drain-stopped", "drain-stopped"])
    assert hosts.source.domains == domains[2:]


def test_drain_fails_if_its_last_guest_is_blocked_after_the_wait(hosts, epti):
    FakeDomain(hosts.source, "web").destination_statuses = [
        GUEST_STATUSES["pending"],
        GUEST_STATUSES["blocked"],
    ]
    result = epti("host", "drain", "--to", "strict", "--wait", 0)
    assert result.status == 1
    assert "moved to strict: blocked (guest-32bit)" in result.out
    assert "virsh -c strict resume" in result.out


def test_drain_skips_a_guest_that_would_be_blocked(hosts, epti):
    FakeDomain(hosts.source, "a").statuses = [GUEST_STATUSES["32-bit"]]
    FakeDomain(hosts.source, "b")
    assert run_drain(epti, "strict") == (1, ["would-be-blocked", "moved"])
    assert run_drain(epti, "strict", "small") == (0, ["moved"])
    assert [domain.name() for domain in hosts.small.domains] == ["a"]


@pytest.mark.parametrize("refusal_message", QEMU_REFUSALS)
def test_refusal_is_quoted_and_drain_tries_the_next_host(hosts, epti, refusal_message):
    hosts.strict.refusal_message = (
        f"QEMU closed the monitor: 2027-01-09 qemu: {refusal_message}\nload failed"
    )
    web_domain = FakeDomain(hosts.source, "web")
    web_domain.statuses = [GUEST_STATUSES["on-stock"]]
    result = epti("migrate", "web", "strict")
    assert f"the destination refused it: {refusal_message}; it stays on the source" in result.out
    assert run_drain(epti, "strict") == (1, ["refused"])
    assert run_drain(epti, "strict", "small") == (0, ["moved"])
    assert hosts.small.domains == [web_domain]


@pytest.mark.parametrize("schema_version", ["1.0", "1.1"])
@pytest.mark.parametrize("options", [[], ["--dry-run"], ["--allow-exposed", "--allow-blocked"]])
def test_nova_instance_is_not_migrated(hosts, epti, schema_version, options):
    nova_domain = FakeDomain(
        hosts.source, "instance-1", metadata=NOVA_METADATA_TEMPLATE.format(schema_version)
    )
    FakeDomain(hosts.source, "web", metadata="<app:instance xmlns:app='urn:example:nova'/>")
    result = epti("migrate", "instance-1", "large", *options)
    assert result.status == 1
    assert f"`openstack server migrate --live-migration {nova_domain.UUIDString()}`" in result.out
    expected_results = ["nova-instance", "would-move" if "--dry-run" in options else "moved"]
    assert run_drain(epti, "large", *options) == (1, expected_results)
    assert nova_domain.flags is None


def test_drain_does_not_undefine_a_migrated_nova_instance(hosts, epti):
    metadata = NOVA_METADATA_TEMPLATE.format("1.1")
    source_definition = FakeDomain(hosts.source, "instance-1", metadata=metadata)
    FakeDomain(hosts.large, "instance-1", metadata=metadata)
    undefine_calls = []
    source_definition.isActive, source_definition.undefineFlags = (
        lambda: False,
        undefine_calls.append,
    )
    assert (run_drain(epti, "large"), undefine_calls) == ((0, ["arrived"]), [])


def test_autostart_is_copied_even_if_the_status_is_unreadable(hosts, epti):
    def fail_status_read(_domain):
        raise build_libvirt_error("the monitor is busy")

    web_domain, autostart_values = FakeDomain(hosts.source, "web"), []
    web_domain.autostart, web_domain.setAutostart, hosts.large.get_status = (
        lambda: True,
        autostart_values.append,
        fail_status_read,
    )
    assert (epti("migrate", "web", "large").status, autostart_values) == (3, [1])


def test_drain_escapes_control_characters_in_domain_names(hosts, epti):
    FakeDomain(hosts.source, "[red]\x1b]0;x\a")
    assert r"[red]\x1b]0;x\x07: moved" in epti("host", "drain", "--to", "large").out


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("migrate missing large", "source has no domain 'missing'"),
        ("migrate web source", "the same host"),
        ("host drain --to large source", "the same host"),
        (
            "-c source -c small host drain --to large",
            "accepts one --connect URI, but got source, small",
        ),
        ("migrate web large --timeout nan", "not a number of seconds"),
        ("migrate web large --wait -1", "--wait"),
        ("migrate web large --bandwidth 0", "--bandwidth"),
        ("host drain", "--to"),
    ],
)
def test_invalid_arguments_are_reported(hosts, epti, arguments, expected_error):
    web_domain = FakeDomain(hosts.source, "web")
    result = epti(*arguments.split())
    assert (result.status, expected_error in result.err, web_domain.flags) == (1, True, None)
