"""Test with promtool that each case fires only the expected alert, at the expected time."""

import re

import pytest
from eptilab.prometheus import MONITORING_DIR
from promtool import RULES_PATH, run_rule_test

ALWAYS_ONE, ALWAYS_ZERO = "1x60", "0x60"
# Series values in promtool's notation, for the source and the destination of a migration.
ONE_UNTIL_MINUTE_5 = "1x5 stale"
ONE_FROM_MINUTE_6 = "_x6 1x54"


def build_host_series(metric_name, values, instance="a", **labels):
    all_labels = {"job": "epti", "instance": instance, **labels}
    selector = ",".join(f'{name}="{value}"' for name, value in all_labels.items())
    return {"series": f"{metric_name}{{{selector}}}", "values": values}


def build_domain_series(metric_name, values=ALWAYS_ONE, instance="a", **labels):
    return build_host_series(f"epti_domain_{metric_name}", values, instance, uuid="u", **labels)


def build_fact_series(fact_name, values):
    return build_host_series("epti_host_fact", values, fact=fact_name)


def build_verdict_series(state, reason="none", values=ALWAYS_ONE, instance="a", hazard="meltdown"):
    return [
        build_domain_series("state", values, instance, hazard=hazard, state=state),
        build_domain_series("reason", values, instance, hazard=hazard, reason=reason),
        build_domain_series("info", ALWAYS_ONE, instance, name="web"),
    ]


def build_slow_counter_series(increment_per_minute):
    counter_values = f"0+{increment_per_minute}x60"
    return [
        build_domain_series("slow_entries_total", counter_values),
        build_domain_series("slow_returns_total", counter_values),
    ]


def build_next_boot_series(modules_fact_values, impact):
    return [
        build_host_series("epti_host_next_boot", ALWAYS_ONE, state="unsafe"),
        build_fact_series("modules", modules_fact_values),
        build_host_series("epti_host_next_boot_lack", ALWAYS_ONE, code="any", impact=impact),
    ]


REQUIRED_SERIES = build_domain_series("required")
DRIFT_SERIES = build_domain_series("drift", setting="meltdown", cause="stock-qemu")
REQUIRED_UNTIL_MIGRATION_SERIES = [
    build_domain_series("required", ONE_UNTIL_MINUTE_5),
    build_domain_series("required", "_x6 0x54", "b"),
]
NOT_READY_SERIES = build_host_series("epti_host_readiness", ALWAYS_ONE, state="not-ready")
UNKNOWN_VERDICT_SERIES = build_verdict_series("unknown", "unreadable")

# Maps a case name to (input series, expected alert). The expected alert is (alert name, first
# firing minute), or None if no alert must fire.
CASES = {
    "no-fault": (
        [
            *build_verdict_series("protected"),
            REQUIRED_SERIES,
            *build_slow_counter_series(60),
            build_host_series("epti_up", ALWAYS_ONE),
        ],
        None,
    ),
    "required-and-exposed": (
        [*build_verdict_series("exposed", "call-gates"), REQUIRED_SERIES],
        ("EptiRequiredButUnprotected", 1),
    ),
    "exposed-by-policy": (
        [
            *build_verdict_series("exposed", "policy-off"),
            build_domain_series("required", ALWAYS_ZERO),
        ],
        None,
    ),
    "required-and-only-mds-exposed": (
        [*build_verdict_series("exposed", hazard="mds"), REQUIRED_SERIES],
        None,
    ),
    "migrated-from-a-host-with-a-require-rule": (
        [
            *REQUIRED_UNTIL_MIGRATION_SERIES,
            *build_verdict_series("exposed", "no-modules", ONE_FROM_MINUTE_6, "b"),
        ],
        ("EptiRequiredButUnprotected", 7),
    ),
    "no-longer-required": (
        [
            *REQUIRED_UNTIL_MIGRATION_SERIES,
            *build_verdict_series("exposed", "policy-off", ONE_FROM_MINUTE_6, "b"),
        ],
        None,
    ),
    "never-required-on-stock": (
        [
            *build_verdict_series("exposed", "no-modules"),
            build_domain_series("required", ALWAYS_ZERO),
        ],
        None,
    ),
    "blocked": ([*build_verdict_series("blocked"), REQUIRED_SERIES], ("EptiDomainBlocked", 1)),
    "stuck-pending": (
        [*build_verdict_series("pending"), build_domain_series("paused", ALWAYS_ZERO)],
        ("EptiStuckPending", 10),
    ),
    "only-mds-pending": (build_verdict_series("pending", hazard="mds"), ("EptiStuckPending", 10)),
    "booting": (build_verdict_series("pending", values="1x5 0x55"), None),
    "pending-and-paused": ([*build_verdict_series("pending"), build_domain_series("paused")], None),
    "on-the-trap-path": (build_verdict_series("protected-slow"), ("EptiSustainedSlowPath", 15)),
    "transient-trap-path": (build_verdict_series("protected-slow", values="1x10 0x50"), None),
    "high-trap-rate": (
        [*build_verdict_series("protected"), *build_slow_counter_series(600_000)],
        ("EptiSustainedSlowPath", 16),
    ),
    "slow-state-and-high-trap-rate": (
        [*build_verdict_series("protected-slow"), *build_slow_counter_series(600_000)],
        ("EptiSustainedSlowPath", 15),
    ),
    "drift": ([*build_verdict_series("protected"), DRIFT_SERIES], ("EptiPolicyDrift", 5)),
    "invalid-policy": (
        [*build_verdict_series("protected"), build_domain_series("policy_invalid")],
        ("EptiPolicyInvalid", 5),
    ),
    "unreadable": (UNKNOWN_VERDICT_SERIES, ("EptiDomainUnreadable", 15)),
    "running-unreadable-with-a-duplicate": (
        [
            *UNKNOWN_VERDICT_SERIES,
            build_domain_series("paused", ALWAYS_ZERO),
            *build_verdict_series("unknown", values=ALWAYS_ZERO, instance="b"),
        ],
        ("EptiDomainUnreadable", 15),
    ),
    "emulated-and-required": (
        [*build_verdict_series("unknown", "not-kvm"), REQUIRED_SERIES],
        ("EptiDomainUnreadable", 15),
    ),
    "incoming-migration": (
        [
            *UNKNOWN_VERDICT_SERIES,
            *build_verdict_series("unknown", values=ALWAYS_ZERO, instance="b"),
        ],
        None,
    ),
    "emulated": (build_verdict_series("unknown", "not-kvm"), None),
    "exporter-down": ([build_host_series("up", ALWAYS_ZERO, "b")], ("EptiMetricsMissing", 5)),
    "libvirt-down": ([build_host_series("epti_up", ALWAYS_ZERO)], ("EptiMetricsMissing", 5)),
    "libvirt-restarts": ([build_host_series("epti_up", "0x2 1x58")], None),
    "no-hosts": (None, ("EptiNoHosts", 5)),
    "rebooted-into-stock": (
        [build_fact_series("modules", "1x4 0x55")],
        ("EptiModulesLost", 10),
    ),
    "rolled-back": (
        [build_fact_series("modules", "1x4 0x55"), build_fact_series("rolled_back", "0x4 1x55")],
        None,
    ),
    "rolled-back-at-the-next-boot": (
        [
            build_fact_series("modules", "1x9 0x50"),
            build_fact_series("rolled_back", "0x4 1x4 0x50"),
        ],
        None,
    ),
    "activated-for-the-next-boot": (
        [build_fact_series("modules", ALWAYS_ZERO), build_fact_series("activated", ALWAYS_ONE)],
        None,
    ),
    "unaffected-cpu-on-stock": (
        [build_fact_series("modules", "1x4 0x55"), build_fact_series("meltdown", ALWAYS_ZERO)],
        None,
    ),
    "not-ready": (
        [NOT_READY_SERIES, build_fact_series("modules", ALWAYS_ONE)],
        ("EptiHostNotReady", 5),
    ),
    "stock-host-is-not-ready": (
        [NOT_READY_SERIES, build_fact_series("modules", ALWAYS_ZERO)],
        None,
    ),
    "unsafe-next-boot": (build_next_boot_series(ALWAYS_ONE, "exposes"), ("EptiUnsafeNextBoot", 15)),
    "stock-host-with-stock-next-boot": (build_next_boot_series(ALWAYS_ZERO, "exposes"), None),
    "stock-host-without-kvm-at-next-boot": (
        build_next_boot_series(ALWAYS_ZERO, "refuses"),
        ("EptiUnsafeNextBoot", 15),
    ),
}


def build_firing_check(minute, alert_name=None):
    return {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="{alert_name}"}}', "value": 1}]
        if alert_name
        else [],
    }


@pytest.mark.parametrize("case_name", CASES)
def test_only_the_expected_alert_fires(case_name):
    series, expected_alert = CASES[case_name]
    if expected_alert:
        alert_name, minute = expected_alert
        checks = [
            build_firing_check(minute - 1),
            build_firing_check(minute, alert_name),
            build_firing_check(30, alert_name),
        ]
    else:
        checks = [build_firing_check(minute) for minute in range(31)]
    series = [] if series is None else [build_host_series("up", ALWAYS_ONE), *series]
    assert run_rule_test(series, promql_expr_test=checks)


def test_annotations_include_the_guest_and_the_command():
    labels = {"job": "epti", "instance": "a", "uuid": "u", "name": "web", "hazard": "meltdown"}
    expected_alert = {
        "exp_labels": {**labels, "state": "exposed", "severity": "critical"},
        "exp_annotations": {
            "summary": "web requires protection from Meltdown, and is exposed",
            "description": "Run `epti status u` on a.",
        },
    }
    alert_check = {
        "eval_time": "2m",
        "alertname": "EptiRequiredButUnprotected",
        "exp_alerts": [expected_alert],
    }
    assert run_rule_test(
        [*build_verdict_series("exposed"), REQUIRED_SERIES], alert_rule_test=[alert_check]
    )


def test_each_alert_has_a_case_and_is_documented():
    alert_names = set(re.findall(r"- alert: (\w+)", RULES_PATH.read_text()))
    assert alert_names == {
        expected_alert[0] for _, expected_alert in CASES.values() if expected_alert
    }
    assert alert_names == set(
        re.findall(r"`(Epti\w+)`", (MONITORING_DIR.parent / "docs/metrics.md").read_text())
    )
