"""Comparison of the results of two runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.serialization import json_keys
from .results import Result


@json_keys("first", "second", "change", "verdict")
@dataclass(frozen=True)
class ResultPair:
    first: Result
    second: Result
    # The relative change from `first.value`, or None if `first.value` is zero.
    change: float | None
    # "slower" or "faster" if the intervals are disjoint, "same" if they overlap, and "unknown" if a
    # result has no interval.
    verdict: str


def _compare_results(first_result: Result, second_result: Result) -> ResultPair:
    difference = second_result.value - first_result.value
    if first_result.ci95 is None or second_result.ci95 is None:
        verdict = "unknown"
    elif abs(difference) <= first_result.ci95 + second_result.ci95:
        verdict = "same"
    else:
        verdict = "slower" if difference > 0 else "faster"
    return ResultPair(
        first_result,
        second_result,
        difference / first_result.value if first_result.value else None,
        verdict,
    )


def find_unpaired_results(results: Sequence[Result], pairs: Sequence[ResultPair]) -> list[Result]:
    paired_results = {result for pair in pairs for result in (pair.first, pair.second)}
    return [result for result in results if result not in paired_results]


def pair_results(
    first_results: Sequence[Result], second_results: Sequence[Result]
) -> list[ResultPair]:
    """Pair the results that have the same key and calibration.

    If the runs have no calibration in common, such as hardware and the model, results are paired
    by key only.
    """
    first_calibrations = {result.calibration for result in first_results}
    common_calibrations = first_calibrations & {result.calibration for result in second_results}
    second_by_key: dict[tuple[str, ...], list[Result]] = {}
    for result in second_results:
        second_by_key.setdefault(result.key, []).append(result)
    return [
        _compare_results(first_result, second_result)
        for first_result in first_results
        for second_result in second_by_key.get(first_result.key, ())
        if not common_calibrations or first_result.calibration == second_result.calibration
    ]
