"""Build epti-calibrate from bench/calibrate/."""

from pathlib import Path

from ..paths import PROJECT_DIR
from . import programs


def build_program() -> Path:
    """Build epti-calibrate and return its path in the cache."""
    sources = sorted((PROJECT_DIR / "bench/calibrate").glob("*.[cS]"))
    abi_header = PROJECT_DIR / "kvm/eptI/abi.h"
    return programs.build_program(
        "epti-calibrate", *sources, flags=("-Werror",), includes=(abi_header,)
    )


def publish_program() -> Path:
    """Copy epti-calibrate to build/calibrate and return its path there."""
    return programs.publish_program(build_program(), "calibrate")
