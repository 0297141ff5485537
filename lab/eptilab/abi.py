"""The names of the values of EPTI's statistics, read from kvm/eptI/abi.h."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache

from .paths import PROJECT_DIR


@cache
def get_enum_names(enum_name: str) -> dict[int, str]:
    """Return the name of each value of the enumeration KVM_EPTI_`enum_name`.

    For example, KVM_EPTI_STATE_PROTECTED_SLOW = 2 yields {2: "protected-slow"} if `enum_name` is
    "state".
    """
    header_text = (PROJECT_DIR / "kvm/eptI/abi.h").read_text()
    members = re.findall(rf"\bKVM_EPTI_{enum_name.upper()}_(\w+) = (\d+),", header_text)
    return {int(value): name.lower().replace("_", "-") for name, value in members}


@dataclass(frozen=True)
class Status:
    """The names of a VM's statistics epti_policy, epti_state, epti_reason and epti_tracking."""

    policy: str
    state: str
    reason: str
    tracking: str

    @classmethod
    def from_stats(cls, stats: Mapping[str, int]) -> "Status":
        return cls(
            *(get_enum_names(field.name)[stats[f"epti_{field.name}"]] for field in fields(cls))
        )
