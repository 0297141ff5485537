"""Reading and writing samples.json, which stores each boot's measurements for the reports."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import EptiError
from ..core.serialization import deserialize_object, json_keys, serialize_object
from .configs import CONFIGS
from .costs import CALIBRATIONS, EVENT_CYCLES

SAMPLES_FILE = "samples.json"
# Fifty times the file size of the lab's default run.
MAX_BYTES = 128 << 20


def _check_printable(*texts: str) -> None:
    for text in texts:
        if not str.isprintable(text):
            raise ValueError(f"{text!r:.40} contains a control character")


@json_keys(
    "suite",
    "benchmark",
    "calibration",
    "value",
    "unit",
    "resolution",
    "counts",
    "raw",
    "epti_exits",
)
@dataclass(frozen=True)
class Sample:
    suite: str
    benchmark: str
    calibration: str
    value: float
    unit: str = "us"
    # The rounding step of `value`.
    resolution: float = 0
    # The emulator's event counts per operation.
    counts: Mapping[str, float] = field(default_factory=dict)
    # lmbench's command and output.
    raw: str = ""
    # KVM's count of the VM exits that EPTI caused, per operation. It is None unless `counts` covers
    # a whole program, and so includes the host's unrelated work.
    epti_exits: float | None = None

    def __post_init__(self) -> None:
        if self.calibration not in CALIBRATIONS:
            raise ValueError(f"unknown calibration '{self.calibration}'")
        _check_printable(self.suite, self.benchmark, self.unit, *self.raw.split())
        count_total = sum(self.counts.values()) + (self.epti_exits or 0)
        if not math.isfinite(self.value + self.resolution + count_total):
            raise ValueError(f"value, resolution or counts of '{self.benchmark}' is not finite")
        if self.counts and self.calibration not in EVENT_CYCLES:
            raise ValueError(
                f"'{self.benchmark}' has counts, but its calibration is '{self.calibration}'"
            )


@json_keys("cpu", "kernel", "config", "samples")
@dataclass(frozen=True)
class Boot:
    cpu: str
    kernel: str
    config: str
    samples: Sequence[Sample]

    def __post_init__(self) -> None:
        _check_printable(self.cpu, self.kernel)
        if self.config not in CONFIGS:
            raise ValueError(f"unknown configuration '{self.config}'")


def read_json(path: Path, file_name: str, max_bytes: int = MAX_BYTES) -> Any:
    """Parse the JSON file `path`, or `path / file_name` if `path` is a directory."""
    file_path = path / file_name if path.is_dir() else path
    try:
        with file_path.open("rb") as stream:
            content = stream.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise EptiError(f"{file_path} is larger than {max_bytes >> 20} MiB")
        return json.loads(content)
    except OSError as error:
        raise EptiError(f"cannot read {file_path}: {error.strerror}") from error
    except ValueError as error:
        raise EptiError(f"{file_path} is not JSON: {error}") from error
    except RecursionError as error:
        raise EptiError(f"{file_path} is nested too deeply") from error


def _deserialize_boot(boot_fields: Mapping[str, Any]) -> Boot:
    samples = [deserialize_object(Sample, sample) for sample in boot_fields["samples"]]
    return deserialize_object(Boot, {**boot_fields, "samples": samples})


def load_boots(path: Path) -> list[Boot]:
    document = read_json(path, SAMPLES_FILE)
    try:
        if not any(boot["samples"] for boot in document["boots"]):
            raise ValueError("'boots' contains no samples")
        return [_deserialize_boot(boot) for boot in document["boots"]]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise EptiError(f"{path} is not a valid {SAMPLES_FILE}: {error}") from error


def save_boots(output_directory: Path, boots: Sequence[Boot]) -> None:
    (output_directory / SAMPLES_FILE).write_text(
        json.dumps({"boots": boots}, default=serialize_object)
    )
