"""The enums of epti.core.model match KVM's ABI, and statuses map to exit statuses."""

import re

import pytest
from eptilab import abi
from eptilab.paths import PROJECT_DIR

from epti.core.model import (
    HostBits,
    MdsMode,
    MeltdownMode,
    Reason,
    State,
    Status,
    Tracking,
    get_exit_status,
)
from epti.virt.client import DomainStats


@pytest.mark.parametrize(
    ("enum_name", "enum_class"),
    [
        ("policy", MeltdownMode),
        ("mds", MdsMode),
        ("state", State),
        ("reason", Reason),
        ("tracking", Tracking),
    ],
)
def test_enum_indexes_match_the_abi(enum_name, enum_class):
    assert dict(enumerate(enum_class)) == abi.get_enum_names(enum_name)


def test_host_bits_match_the_abi():
    abi_header = (PROJECT_DIR / "kvm/eptI/abi.h").read_text()
    shifts = re.findall(r"#define KVM_EPTI_HOST_(\w+)\s+\(1 << (\d+)\)", abi_header)
    assert {bit.name: bit.value for bit in HostBits} == {
        name: 1 << int(shift) for name, shift in shifts
    }


def test_status_is_decoded_from_domain_statistics():
    stats_record = {
        "state.state": 1,
        "vm.epti_state.cur": 2,
        "vm.epti_reason.cur": 13,
        "vm.epti_policy.cur": 2,
        "vm.epti_tracking.cur": 3,
        "vm.epti_host.cur": 3,
        "vm.epti_managed.cur": 1,
        "vm.epti_sequence.cur": 7,
    }
    host_bits = HostBits.IOCTLS | HostBits.AFFECTED
    expected_status = Status(
        "protected-slow", "layout-changed", "require", "root", host_bits, True, 7
    )
    assert DomainStats(None, stats_record).status == expected_status


@pytest.mark.parametrize(
    ("stats_record", "expected_status"),
    [
        ({"state.state": 1, "vm.pages_4k.cur": 9}, "exposed (no-modules)"),
        ({"state.state": 1}, "unknown (unreadable)"),
        ({"state.state": 5}, "unknown (not-running)"),
        ({"vm.epti_state.cur": 99, "vm.epti_reason.cur": 99}, "unknown (unreadable)"),
    ],
)
def test_missing_or_unknown_statistics_are_never_safe(stats_record, expected_status):
    assert str(DomainStats(None, stats_record).status) == expected_status


def test_most_severe_state_determines_the_exit_status():
    assert get_exit_status([State.PROTECTED, State.PENDING, State.BLOCKED, State.NOT_NEEDED]) == 0
    assert get_exit_status([State.PROTECTED, State.UNKNOWN]) == 3
    assert get_exit_status([State.UNKNOWN, State.EXPOSED]) == 2


def test_usage_error_exits_with_status_1(epti):
    result = epti("--no-such-option")
    assert result.status == 1
    assert "--no-such-option" in result.err
