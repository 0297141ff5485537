"""Confidence intervals, overheads, breakdowns and targets, from samples with known results."""

import random
from dataclasses import replace

import pytest
from bench_samples import build_boots, build_modelled_row

from epti.bench import analysis, tables
from epti.bench.stats import Estimate, compute_geometric_mean
from epti.bench.targets import evaluate_targets


def build_estimate(values, first_boot_index=0, resolution=0):
    return Estimate.from_boots(dict(enumerate(values, first_boot_index)), resolution)


def test_interval_of_a_mean_uses_students_t():
    assert build_estimate([1, 2, 3]).ci95 == pytest.approx(4.303 / 3**0.5)


def test_interval_is_none_for_one_boot():
    assert build_estimate([1]).ci95 is None
    assert (build_estimate([1, 2]) / build_estimate([1], 2)).ci95 is None


def test_interval_includes_the_rounding_error():
    assert build_estimate([0.57] * 3, resolution=0.01).ci95 >= 0.005


def test_rows_of_one_boot_are_treated_as_correlated():
    row_estimate = build_estimate([9, 10, 11])
    assert compute_geometric_mean([row_estimate] * 20).ci95 == pytest.approx(row_estimate.ci95)


def test_interval_of_a_ratio_has_95_percent_coverage():
    random_generator, trial_count, covered_count = random.Random(6), 2000, 0
    for _ in range(trial_count):
        baseline_time, kpti_time, epti_time = (
            build_estimate([random_generator.gauss(mean, 0.01) for _ in range(3)], 3 * index)
            for index, mean in enumerate((1, 1.4, 1.2))
        )
        ratio = (epti_time / baseline_time).scale(1, -1) / (kpti_time / baseline_time).scale(1, -1)
        covered_count += abs(ratio.value - 0.5) <= ratio.ci95
    assert 0.94 <= covered_count / trial_count <= 0.99


def build_table(**configs):
    return analysis.analyse_boots(build_boots(**configs))[0].tables[0]


def test_overhead_is_the_geometric_mean_of_the_ratios():
    table = build_table(none={"a": 1, "b": 10}, epti={"a": 4, "b": 10})
    assert table.compute_overhead("epti").value == pytest.approx(1)


def test_mean_overhead_is_none_if_a_row_is_missing():
    table = build_table(none={"a": 1, "b": 10}, epti={"a": 4})
    assert table.compute_overhead("epti") is None
    assert table.compute_overhead("epti", "a").value == pytest.approx(3)


def test_breakdown_uses_cycle_costs_and_sums_to_the_overhead():
    table = build_table(
        none={
            "call": build_modelled_row(guest_instruction=400),
            "walk": build_modelled_row(tlb_miss=10),
        },
        epti={
            "call": build_modelled_row(
                guest_instruction=410, vmfunc=2, stub_instruction=20, verw=1
            ),
            "walk": build_modelled_row(tlb_miss=11, vm_exit=1, host_instruction=600, host_verw=1),
        },
    )
    zero_breakdown = dict.fromkeys(["switches", "stubs", "exits", "TLB", "VERW", "rest"], 0)
    call_breakdown = {"switches": 320 / 200, "stubs": 10 / 200, "VERW": 518 / 200, "rest": 5 / 200}
    assert table.compute_breakdown("epti", "call") == pytest.approx(zero_breakdown | call_breakdown)
    assert table.compute_breakdown("epti", "walk") == pytest.approx(
        zero_breakdown | {"exits": 2018 / 600, "TLB": 0.1}
    )
    assert sum(table.compute_breakdown("epti").values()) == pytest.approx(
        table.compute_overhead("epti").value
    )


def get_verdicts(spread=0.0001, boot_count=3, **configs):
    (platform,) = analysis.analyse_boots(build_boots(boot_count, spread, **configs))
    return {target.title: target.verdict for target in evaluate_targets(platform)}


@pytest.mark.parametrize(
    ("epti_time", "spread", "boot_count", "expected_verdict"),
    [
        (1.19, 0.0001, 3, "met"),
        (1.21, 0.0001, 3, "missed"),
        (1.19, 0.01, 3, "undecided"),
        (1.21, 0.01, 3, "undecided"),
        (1.01, 0, 1, "undecided"),
    ],
)
def test_target_is_undecided_if_its_interval_contains_the_limit(
    epti_time, spread, boot_count, expected_verdict
):
    verdicts = get_verdicts(
        spread, boot_count, none={"a": 1}, kpti={"a": 1.4}, epti={"a": epti_time}
    )
    assert verdicts["against KPTI with PCID"] == expected_verdict


def test_each_target_has_its_own_limit():
    two_vmfuncs_us = 320 / 3600
    verdicts = get_verdicts(
        none={"null-call": 0.1, "b": 1},
        stock={"null-call": 0.1, "b": 0.99},
        kpti={"null-call": 1, "b": 1.1},
        kpti_nopcid={"null-call": 0.2, "b": 2},
        epti={"null-call": 0.1 + 1.04 * two_vmfuncs_us, "b": 1.2},
    )
    assert verdicts == {
        "against KPTI with PCID": "met",
        "against KPTI without PCID": "missed",
        "any row, over KPTI's time": "missed",
        "null call, against two VMFUNCs": "met",
        "epti=off, over stock KVM's time": "missed",
    }


@pytest.mark.parametrize(
    ("offload_time", "exempt_time", "expected_verdict"),
    [(1.519, 1.149, "met"), (1.521, 1.151, "missed")],
)
def test_offload_and_exemption_are_limited_by_their_shares_of_kpti(
    offload_time, exempt_time, expected_verdict
):
    verdicts = get_verdicts(
        none={"a": 1},
        kpti={"a": 2},
        epti={"a": 1.5},
        epti_offload={"a": offload_time},
        epti_exempt={"a": exempt_time},
    )
    assert verdicts["offload, share beyond EPTI's"] == expected_verdict
    assert verdicts["exempt, against KPTI with PCID"] == expected_verdict


def test_each_mix_is_limited_to_two_percent_over_epti():
    verdicts = get_verdicts(
        suite="mixes", epti={"a": 1, "b": 1}, epti_exempt={"a": 1.019, "b": 1.021}
    )
    assert verdicts == {"a, over EPTI's time": "met", "b, over EPTI's time": "missed"}


def build_noisy_boots(**added_events_by_config):
    """Return boots whose times vary far more than the cost of the added events."""
    return build_boots(
        relative_spread=0.05,
        **{
            config: {"a": build_modelled_row(guest_instruction=1e6, **added_events)}
            for config, added_events in {"none": {}, **added_events_by_config}.items()
        },
    )


def get_target(boots, title):
    (platform,) = analysis.analyse_boots(boots)
    return next(target for target in evaluate_targets(platform) if target.title == title)


@pytest.mark.parametrize(
    ("kpti_events", "epti_events", "expected_verdict"),
    [
        ({"cr3_write": 2}, {"vmfunc": 2}, "met"),
        ({"cr3_write": 2}, {"vmfunc": 4}, "missed"),
        ({"cr3_write": 2}, {"vmfunc": 2, "vm_exit": 1}, "missed"),
        ({"tlb_miss": 1 / 3}, {"tlb_miss": 1 / 3}, "met"),
    ],
)
def test_counted_events_decide_if_the_times_do_not(kpti_events, epti_events, expected_verdict):
    boots = build_noisy_boots(kpti=kpti_events, epti=epti_events)
    target = get_target(boots, "any row, over KPTI's time")
    assert (target.verdict, target.note.endswith("counted: a")) == (expected_verdict, True)
    assert target.timed_estimate.ci95 > 0.05


@pytest.mark.parametrize(
    ("exit_count", "epti_exit_count", "expected_verdict"),
    [(2, 0, "met"), (3, 0, "missed"), (1, 1, "missed")],
)
def test_counted_events_of_a_program_include_only_eptis_part_of_the_host(
    exit_count, epti_exit_count, expected_verdict
):
    """EPTI saves 280 cycles on the switches, and adds 125 to each VM exit."""
    host_events = {"vm_exit": exit_count, "host_instruction": 50_000}
    boots = build_noisy_boots(kpti={"cr3_write": 2}, epti={"vmfunc": 2, **host_events})
    for boot in boots:
        epti_exits = epti_exit_count if boot.config == "epti" else 0
        boot.samples[0] = replace(boot.samples[0], epti_exits=epti_exits)
    assert get_target(boots, "any row, over KPTI's time").verdict == expected_verdict


@pytest.mark.parametrize(
    ("vmfunc_count", "epti_miss_counts", "expected_verdict", "expected_method"),
    [
        (2, (0, 5, 10), "undecided", ""),
        (2, (9, 10, 11), "missed", "counted"),
    ],
)
def test_counted_events_include_tlb_misses(
    vmfunc_count, epti_miss_counts, expected_verdict, expected_method
):
    boots = build_noisy_boots(kpti={"cr3_write": 2}, epti={"vmfunc": vmfunc_count})
    for boot, miss_count in zip(boots[-3:], epti_miss_counts, strict=True):
        (sample,) = boot.samples
        boot.samples[0] = replace(sample, counts={**sample.counts, "tlb_miss": miss_count})
    target = get_target(boots, "any row, over KPTI's time")
    assert (target.verdict, target.counting_method) == (expected_verdict, expected_method)


@pytest.mark.parametrize(
    ("added_instructions", "expected_verdict"), [(89e3, "met"), (91e3, "missed")]
)
def test_counted_events_of_exempt_processes_include_the_guests_instructions(
    added_instructions, expected_verdict
):
    """KPTI adds 300,000 cycles, so the limit is 90,000 instructions."""
    boots = build_noisy_boots(kpti={"cr3_write": 1000}, epti_exempt={})
    for boot in boots[-3:]:
        counts = {"guest_instruction": 1e6 + added_instructions}
        boot.samples[0] = replace(boot.samples[0], counts=counts)
    assert get_target(boots, "exempt, against KPTI with PCID").verdict == expected_verdict


def test_each_slow_path_is_limited_to_one_and_a_half_times_kpti():
    verdicts = get_verdicts(
        suite="slow-paths",
        none={"a": 1, "b": 1},
        kpti={"a": 2, "b": 2},
        epti={"a": 2.99, "b": 3.01},
    )
    assert verdicts == {"a, over KPTI's time": "met", "b, over KPTI's time": "missed"}


def test_slow_path_target_reports_vm_exits_per_operation():
    boots = build_boots(
        suite="slow-paths",
        kpti={"a": build_modelled_row(guest_instruction=400, vm_exit=-0.001)},
        epti={"a": build_modelled_row(guest_instruction=400, vm_exit=2.5)},
    )
    (target,) = evaluate_targets(analysis.analyse_boots(boots)[0])
    assert target.note == "VM exits: kpti 0.00, epti 2.50"


def test_a_printed_interval_is_rounded_up():
    assert tables.format_number(1.5, 0.00001) == "1.500 ±0.001"
