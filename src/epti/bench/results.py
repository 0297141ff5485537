"""Reading and validating results.json, for `epti bench compare` and the dashboard."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import EptiError
from ..core.serialization import json_keys
from .samples import MAX_BYTES, read_json

RESULTS_FILE = "results.json"


@json_keys("suite", "benchmark", "config", "calibration", "value", "unit", "ci95")
@dataclass(frozen=True)
class Result:
    suite: str
    benchmark: str
    config: str
    calibration: str
    value: float
    unit: str
    ci95: float | None

    @property
    def key(self) -> tuple[str, ...]:
        return self.suite, self.benchmark, self.config, self.unit


def _get_string(entry: dict[str, Any], key: str) -> str:
    if not isinstance(text := entry[key], str):
        raise ValueError(f"'{key}' must be a string, got {text!r:.40}")
    return text


def _get_number(entry: dict[str, Any], key: str) -> float:
    number = entry[key]
    # This rejects booleans, NaN, and integers outside the range of a float.
    if type(number) not in (int, float) or not abs(number) <= sys.float_info.max:
        raise ValueError(f"'{key}' must be a finite number, got {number!r:.40}")
    return float(number)


def _parse_result(entry: object) -> Result:
    if not isinstance(entry, dict):
        raise ValueError(f"{entry!r:.40} is not an object")
    try:
        string_keys = ("suite", "benchmark", "config", "calibration", "unit")
        return Result(
            **{name: _get_string(entry, name) for name in string_keys},
            value=_get_number(entry, "value"),
            ci95=None if entry.get("ci95") is None else _get_number(entry, "ci95"),
        )
    except KeyError as error:
        raise ValueError(f"missing key {error}") from error


def load_results(path: Path, max_bytes: int = MAX_BYTES) -> list[Result]:
    """Load the results from the file `path`, or from results.json in the directory `path`."""
    document = read_json(path, RESULTS_FILE, max_bytes)
    if not isinstance(document, list):
        raise EptiError(f"{path} is not a valid {RESULTS_FILE}: the top-level value is not a list")
    results: dict[tuple[str, ...], Result] = {}
    for entry_number, entry in enumerate(document, 1):
        try:
            result = _parse_result(entry)
            if results.setdefault((*result.key, result.calibration), result) != result:
                row_name = f"{result.suite}/{result.benchmark}"
                raise ValueError(f"conflicts with an earlier result for {row_name!r:.80}")
        except ValueError as error:
            raise EptiError(f"{path}: result {entry_number}: {error}") from error
    return list(results.values())
