"""Over simulated days, each alert fires while its cause persists and resolves when it ends.

A scenario is a list of phases. Each phase has a duration and the exporters' output during it.
promtool evaluates all scenarios in one run, so each has its own hosts and its own guest.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby

import pytest
from promtool import RULES_PATH, run_rule_test

from epti.core.model import State

STEP_MINUTES = 4
STEPS_PER_HOUR = 60 // STEP_MINUTES
STEPS_PER_DAY = 24 * STEPS_PER_HOUR
# The longest `for` duration, and the time for which an alert keeps firing after its cause ends.
FIRING_DELAY_STEPS = 5
RESOLVING_DELAY_STEPS = 3


@dataclass(frozen=True)
class GuestState:
    state: str = "protected"
    reason: str = "none"
    requested_mode: str = "auto"
    source: str = "built-in"
    name: str = "web"
    project: str = "shop"
    paused: bool = False
    drift_cause: str | None = None
    # "readable", "invalid", "busy" (no XML) or "no-record".
    policy: str = "readable"

    def get_samples(self):
        is_readable = self.policy == "readable"
        yield "info", {"name": self.name, "project": self.project}, 1
        for state in State:
            yield "state", {"hazard": "meltdown", "state": state}, state == self.state
        yield "reason", {"hazard": "meltdown", "reason": self.reason}, 1
        dma_reason = "unreadable" if self.policy == "busy" else "no-devices"
        yield "reason", {"hazard": "dma", "reason": dma_reason}, 1
        yield "paused", {}, self.paused
        yield "required", {}, is_readable and self.requested_mode == "require"
        yield "policy_invalid", {}, self.policy == "invalid"
        yield "policy_unknown", {}, self.policy in ("busy", "no-record")
        if is_readable:
            yield (
                "policy",
                {"setting": "meltdown", "asked": self.requested_mode, "source": self.source},
                1,
            )
        if is_readable and self.drift_cause:
            yield "drift", {"setting": "meltdown", "cause": self.drift_cause}, 1


@dataclass(frozen=True)
class HostState:
    guest: GuestState | None = None
    instance: str = "a"
    rack: str = "1"
    exporter_up: bool = True
    libvirt_up: bool = True
    # Whether EPTI's modules are loaded, or None if the exporter cannot determine that.
    modules: bool | None = True
    activated: bool = False
    rolled_back: bool = False
    readiness: str = "ready"
    next_boot: str = "safe"
    next_boot_issue: str | None = None

    def get_samples(self, uuid):
        yield "up", {}, self.exporter_up
        if not self.exporter_up:
            return
        yield "epti_up", {}, self.libvirt_up
        if not self.libvirt_up:
            return
        for fact in ("modules", "activated", "rolled_back"):
            if (value := getattr(self, fact)) is not None:
                yield "epti_host_fact", {"fact": fact}, value
        yield "epti_host_readiness", {"state": self.readiness}, 1
        yield "epti_host_next_boot", {"state": self.next_boot}, 1
        if self.next_boot_issue:
            yield "epti_host_next_boot_lack", {"code": self.next_boot_issue, "impact": "exposes"}, 1
        for metric, labels, value in self.guest.get_samples() if self.guest else ():
            yield f"epti_domain_{metric}", {"uuid": uuid, **labels}, value


@dataclass(frozen=True)
class Scenario:
    """A sequence of host states: `initial_hosts`, `firing_phases`, then `final_hosts`.

    The alert `alert_name` must fire only during `firing_phases`.
    """

    alert_name: str
    # (step count, host states) for each phase.
    firing_phases: list[tuple[int, list[HostState]]]
    final_hosts: list[HostState]
    initial_hosts: list[HostState]

    @property
    def end_step(self):
        return STEPS_PER_HOUR + sum(step_count for step_count, _ in self.firing_phases)

    def get_series(self, scenario_name, last_step):
        phases = [
            (STEPS_PER_HOUR, self.initial_hosts),
            *self.firing_phases,
            (last_step + 1 - self.end_step, self.final_hosts),
        ]
        values_by_series = defaultdict(dict)
        for phase_index, (_, hosts) in enumerate(phases):
            for host in hosts:
                target_labels = {
                    "job": "epti",
                    "instance": f"{scenario_name}/{host.instance}",
                    "rack": host.rack,
                }
                for metric, labels, value in host.get_samples(uuid=scenario_name):
                    label_pairs = {**target_labels, "scenario": scenario_name, **labels}.items()
                    selector = ",".join(
                        f'{label_name}="{label_value}"' for label_name, label_value in label_pairs
                    )
                    values_by_series[f"{metric}{{{selector}}}"][phase_index] = int(value)
        for series, values_by_phase in values_by_series.items():
            step_values = [
                values_by_phase.get(phase_index)
                for phase_index, (step_count, _) in enumerate(phases)
                for _ in range(step_count)
            ]
            yield {"series": series, "values": format_values(step_values)}


def format_values(step_values):
    """Format `step_values` in promtool's notation.

    An element that is None is a missing sample. Each sequence of these starts with `stale`.
    """
    terms = []
    for value, equal_values in groupby(step_values):
        repeat_count = len(list(equal_values)) - 1
        if value is not None:
            terms.append(f"{value}x{repeat_count}" if repeat_count else str(value))
        else:
            terms.append(f"stale _x{repeat_count}" if repeat_count else "stale")
    return " ".join(terms)


HEALTHY_HOST = HostState(GuestState())
REQUIRED_GUEST = GuestState(requested_mode="require", source="rule 1")
STOCK_KVM_GUEST = GuestState("exposed", "no-modules")
STOCK_HOST = HostState(modules=False, readiness="not-ready")
UNSAFE_BOOT_FIELDS = {"next_boot": "unsafe", "next_boot_issue": "build-skipped"}

GUEST_CAUSES = {
    "EptiRequiredButUnprotected": replace(REQUIRED_GUEST, state="exposed", reason="guest-32bit"),
    "EptiDomainBlocked": replace(REQUIRED_GUEST, state="blocked", paused=True),
    "EptiStuckPending": GuestState("pending"),
    "EptiSustainedSlowPath": GuestState("protected-slow", "nested-host"),
    "EptiPolicyDrift": GuestState(drift_cause="not-applied"),
    "EptiPolicyInvalid": GuestState(policy="invalid"),
    "EptiDomainUnreadable": GuestState("unknown", "unreadable"),
}
HOST_CAUSES = {
    "EptiMetricsMissing": HostState(libvirt_up=False),
    "EptiModulesLost": STOCK_HOST,
    "EptiHostNotReady": HostState(readiness="not-ready"),
    "EptiUnsafeNextBoot": HostState(**UNSAFE_BOOT_FIELDS),
}


def build_event_states(host):
    """Map each event that preserves `host`'s alert cause to the host states after the event."""
    hosts_by_event = {
        "no-event": [host],
        "exporter-down": [replace(host, exporter_up=False)],
        "libvirt-down": [replace(host, libvirt_up=False)],
        "target-relabelled": [replace(host, rack="2")],
    }
    if guest := host.guest:
        busy_guest = replace(guest, state="unknown", reason="unreadable", drift_cause=None)
        hosts_by_event |= {
            "monitor-busy": [replace(host, guest=replace(busy_guest, policy="busy"))],
            "xml-busy": [replace(host, guest=replace(guest, policy="busy"))],
            "renamed": [replace(host, guest=replace(guest, name="db", project="bank"))],
            "migrated": [HostState(), replace(host, instance="b")],
            "paused": [replace(host, guest=replace(guest, paused=True))],
        }
    return hosts_by_event


def build_scenarios(long_phase_steps):
    """Return the scenarios by name. The event of each scenario lasts `long_phase_steps` steps."""
    scenarios = {}

    def add_scenario(
        scenario_name,
        alert_name,
        *firing_phases,
        final_hosts=(HEALTHY_HOST,),
        initial_hosts=(HEALTHY_HOST,),
    ):
        scenarios[f"{alert_name}/{scenario_name}"] = Scenario(
            alert_name, list(firing_phases), list(final_hosts), list(initial_hosts)
        )

    hosts_by_alert = {
        alert_name: HostState(guest) for alert_name, guest in GUEST_CAUSES.items()
    } | HOST_CAUSES
    for alert_name, host in hosts_by_alert.items():
        for name, hosts in build_event_states(host).items():
            add_scenario(
                name,
                alert_name,
                (STEPS_PER_HOUR, [host]),
                (long_phase_steps, hosts),
                (STEPS_PER_HOUR, [host]),
            )
        # The outages must not reset the alert's `for` timer.
        add_scenario(
            "flapping",
            alert_name,
            *[(1, [host]), (1, [replace(host, exporter_up=False)])] * STEPS_PER_HOUR,
        )

    for alert_name, guest in GUEST_CAUSES.items():
        host, unreachable_host = HostState(guest), HostState(exporter_up=False)
        add_scenario(
            "restarted",
            alert_name,
            (STEPS_PER_HOUR, [host]),
            (1, [HostState()]),
            (STEPS_PER_HOUR, [host]),
        )
        add_scenario("deleted", alert_name, (STEPS_PER_HOUR, [host]), final_hosts=[HostState()])
        evacuated_hosts = [unreachable_host, replace(HEALTHY_HOST, instance="b")]
        add_scenario(
            "evacuated",
            alert_name,
            (STEPS_PER_HOUR, [host]),
            (long_phase_steps, [unreachable_host]),
            final_hosts=evacuated_hosts,
        )

    alert_name = "EptiRequiredButUnprotected"
    required_hosts, stock_destination_hosts = (
        [HostState(REQUIRED_GUEST)],
        [HostState(), replace(STOCK_HOST, instance="b", guest=STOCK_KVM_GUEST)],
    )
    add_scenario(
        "migrated-to-stock",
        alert_name,
        (long_phase_steps, stock_destination_hosts),
        initial_hosts=required_hosts,
        final_hosts=required_hosts,
    )
    policy_off_host = replace(
        stock_destination_hosts[1],
        guest=replace(STOCK_KVM_GUEST, requested_mode="off", source="metadata"),
    )
    add_scenario(
        "policy-set-to-off",
        alert_name,
        (long_phase_steps, stock_destination_hosts),
        initial_hosts=required_hosts,
        final_hosts=[policy_off_host],
    )
    add_scenario(
        "migrated-from-a-host-with-a-minimum",
        alert_name,
        (long_phase_steps, [policy_off_host]),
        initial_hosts=required_hosts,
        final_hosts=required_hosts,
    )
    module_parameter_hosts = [HostState(replace(REQUIRED_GUEST, source="kvm_intel.epti"))]
    rebooted_hosts = [replace(STOCK_HOST, guest=STOCK_KVM_GUEST)]
    add_scenario(
        "rebooted",
        alert_name,
        (long_phase_steps, rebooted_hosts),
        initial_hosts=module_parameter_hosts,
        final_hosts=module_parameter_hosts,
    )
    exposed_guest = GUEST_CAUSES[alert_name]
    for policy in ("invalid", "no-record"):
        unreadable_policy_host = HostState(replace(exposed_guest, policy=policy))
        add_scenario(
            f"policy-{policy}",
            alert_name,
            (STEPS_PER_HOUR, [HostState(exposed_guest)]),
            (long_phase_steps, [unreadable_policy_host]),
        )
    revoked_host = HostState(replace(exposed_guest, requested_mode="auto"))
    add_scenario(
        "revoked",
        alert_name,
        (STEPS_PER_HOUR, [HostState(exposed_guest)]),
        final_hosts=[revoked_host],
    )

    alert_name = "EptiPolicyDrift"
    drifting_guest = GUEST_CAUSES[alert_name]
    for name, field_changes in {
        "cause-changed": {"drift_cause": "stock-qemu"},
        "policy-invalid": {"policy": "invalid"},
        "no-record": {"policy": "no-record"},
    }.items():
        add_scenario(
            name,
            alert_name,
            (STEPS_PER_HOUR, [HostState(drifting_guest)]),
            (long_phase_steps, [HostState(replace(drifting_guest, **field_changes))]),
        )

    emulated_guest = GuestState("unknown", "not-kvm")
    add_scenario(
        "emulated",
        alert_name,
        (STEPS_PER_HOUR, [HostState(replace(emulated_guest, drift_cause="not-applied"))]),
        final_hosts=[HostState(emulated_guest)],
    )

    alternating_phases = [
        (1, [HostState(GuestState("pending"))]),
        (1, [HostState(GuestState("unknown", "unreadable"))]),
    ]
    add_scenario("alternating", "EptiStuckPending", *alternating_phases * STEPS_PER_HOUR)

    alert_name = "EptiModulesLost"
    add_scenario(
        "modules-unknown",
        alert_name,
        (STEPS_PER_HOUR, [STOCK_HOST]),
        (long_phase_steps, [HostState(modules=None)]),
    )
    add_scenario(
        "rolled-back",
        alert_name,
        (long_phase_steps, [STOCK_HOST]),
        final_hosts=[replace(STOCK_HOST, rolled_back=True)],
    )
    activated_host = replace(STOCK_HOST, activated=True, **UNSAFE_BOOT_FIELDS)
    add_scenario(
        "activated-but-never-loaded",
        alert_name,
        (long_phase_steps, [activated_host]),
        initial_hosts=[STOCK_HOST],
    )

    for alert_name, name, host in (
        ("EptiHostNotReady", "unverified", HostState(readiness="unknown")),
        ("EptiHostNotReady", "rebooted", STOCK_HOST),
        ("EptiUnsafeNextBoot", "rebooted", replace(STOCK_HOST, **UNSAFE_BOOT_FIELDS)),
        (
            "EptiUnsafeNextBoot",
            "unverified",
            HostState(next_boot="unknown", next_boot_issue="unknown-kernel"),
        ),
    ):
        add_scenario(
            name,
            alert_name,
            (STEPS_PER_HOUR, [HOST_CAUSES[alert_name]]),
            (long_phase_steps, [host]),
        )
    return scenarios


def build_check(scenario_name, alert_name, first_step, last_step, *, is_firing):
    """Return a check of the alert `alert_name` from `first_step` to `last_step`, inclusive.

    The alert must fire at every step if `is_firing` is true, and otherwise at no step.
    """
    selector = (
        f'ALERTS{{alertname="{alert_name}", alertstate="firing", scenario="{scenario_name}"}}'
    )
    # Prometheus 2 and 3 differ on a sample at a range's start, so start half a step earlier.
    range_minutes = (last_step - first_step) * STEP_MINUTES + STEP_MINUTES // 2
    return {
        "expr": f"count_over_time(group({selector})[{range_minutes}m:{STEP_MINUTES}m])",
        "eval_time": f"{last_step * STEP_MINUTES}m",
        "exp_samples": [{"labels": "{}", "value": last_step - first_step + 1}] if is_firing else [],
    }


def assert_checks(series, checks):
    assert run_rule_test(list(series), f"{STEP_MINUTES}m", promql_expr_test=checks)


def assert_scenarios(scenarios):
    last_step = max(scenario.end_step for scenario in scenarios.values()) + STEPS_PER_HOUR
    series, checks = [], []
    for scenario_name, scenario in scenarios.items():
        series += scenario.get_series(scenario_name, last_step)
        alert_name, end_step = scenario.alert_name, scenario.end_step
        checks += [
            build_check(scenario_name, alert_name, 0, STEPS_PER_HOUR - 1, is_firing=False),
            build_check(
                scenario_name,
                alert_name,
                STEPS_PER_HOUR + FIRING_DELAY_STEPS,
                end_step - 1,
                is_firing=True,
            ),
            build_check(
                scenario_name,
                alert_name,
                end_step + RESOLVING_DELAY_STEPS,
                last_step,
                is_firing=False,
            ),
        ]
    assert_checks(series, checks)


parametrize_duration = pytest.mark.parametrize(
    "long_phase_steps",
    [
        pytest.param(STEPS_PER_HOUR, id="hour"),
        pytest.param(3 * STEPS_PER_DAY, id="days", marks=pytest.mark.full),
    ],
)


@parametrize_duration
def test_each_alert_fires_while_its_cause_persists(long_phase_steps):
    assert_scenarios(build_scenarios(long_phase_steps))


def test_stock_kvm_alerts_persist_for_more_than_a_day():
    scenarios = build_scenarios(2 * STEPS_PER_DAY)
    scenario_names = ("EptiRequiredButUnprotected/migrated-to-stock", "EptiModulesLost/no-event")
    assert_scenarios({name: scenarios[name] for name in scenario_names})


@parametrize_duration
@pytest.mark.parametrize(
    "intermediate_host",
    [HostState(), HostState(GuestState("not-needed", "cpu-not-affected"), "c", modules=False)],
    ids=["shut-off", "on-an-unaffected-host"],
)
def test_require_is_retained_until_the_guest_is_exposed(intermediate_host, long_phase_steps):
    alert_name = "EptiRequiredButUnprotected"
    stock_destination_hosts = [replace(STOCK_HOST, instance="b", guest=STOCK_KVM_GUEST)]
    scenario = Scenario(
        alert_name,
        [(long_phase_steps, [intermediate_host])],
        stock_destination_hosts,
        [HostState(REQUIRED_GUEST)],
    )
    last_step = scenario.end_step + STEPS_PER_HOUR
    checks = [
        build_check("guest", alert_name, 0, scenario.end_step - 1, is_firing=False),
        build_check(
            "guest", alert_name, scenario.end_step + FIRING_DELAY_STEPS, last_step, is_firing=True
        ),
    ]
    assert_checks(scenario.get_series("guest", last_step), checks)


@parametrize_duration
def test_removing_all_targets_resolves_no_alert(long_phase_steps):
    alert_name = "EptiDomainBlocked"
    scenario = Scenario(
        alert_name, [(STEPS_PER_HOUR, [HostState(GUEST_CAUSES[alert_name])])], [], [HEALTHY_HOST]
    )
    last_step = scenario.end_step + long_phase_steps
    checks = [
        build_check(
            "guest", alert_name, STEPS_PER_HOUR + FIRING_DELAY_STEPS, last_step, is_firing=True
        ),
        build_check(
            "", "EptiNoHosts", scenario.end_step + FIRING_DELAY_STEPS, last_step, is_firing=True
        ),
    ]
    assert_checks(scenario.get_series("guest", last_step), checks)


def test_each_alert_has_scenarios():
    alert_names = set(re.findall(r"- alert: (\w+)", RULES_PATH.read_text()))
    assert alert_names == {
        "EptiNoHosts",
        *(scenario.alert_name for scenario in build_scenarios(STEPS_PER_HOUR).values()),
    }
