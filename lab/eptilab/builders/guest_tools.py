"""Build epti-guest from guest-tools/."""

from pathlib import Path

from ..paths import PROJECT_DIR
from . import programs


def build_program() -> Path:
    """Build epti-guest and return its path in the cache."""
    sources = sorted((PROJECT_DIR / "guest-tools").glob("*.c"))
    abi_header = PROJECT_DIR / "kvm/eptI/abi.h"
    return programs.build_program(
        "epti-guest", *sources, flags=("-Werror",), includes=(abi_header,)
    )


def publish_program() -> Path:
    """Copy epti-guest to build/guest-tools and return its path there."""
    return programs.publish_program(build_program(), "guest-tools")
