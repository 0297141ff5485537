"""Types shared by KVM and the tools. The numeric values are those of kvm/eptI/abi.h."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum, IntFlag, StrEnum
from functools import cache
from typing import Any, Self

from .serialization import json_keys


@cache
def _get_members_by_number(enum_class: type[StrEnum]) -> dict[int, Any]:
    return dict(enumerate(enum_class))


class NumberedEnum(StrEnum):
    """A string enum that KVM reports as an integer: the index of the member."""

    @classmethod
    def from_number(cls, number: int | None) -> Self | None:
        """Return the member at index `number`, or None if this version has no such member."""
        return None if number is None else _get_members_by_number(cls).get(number)


class MeltdownMode(NumberedEnum):
    """A Meltdown policy."""

    OFF = "off"
    AUTO = "auto"
    REQUIRE = "require"
    FORCE = "force"


class MdsMode(NumberedEnum):
    """An MDS policy."""

    OFF = "off"
    AUTO = "auto"
    CLEAR = "clear"


class PassthroughMode(NumberedEnum):
    """A policy for assigned devices. The numbers are QEMU's."""

    ALLOW = "allow"
    VIOMMU = "viommu"
    LISTED = "listed"
    DENY = "deny"


class OffloadMode(NumberedEnum):
    """An offload setting. The numbers are QEMU's. A policy has only OFF and ON."""

    OFF = "off"
    ON = "on"
    # Like ON, for a guest that is resumed instead of booted.
    ACCEPT = "accept"


class ExemptionMode(NumberedEnum):
    """A policy for process exemptions."""

    DENY = "deny"
    ALLOW = "allow"


class State(NumberedEnum):
    UNKNOWN = "unknown"
    PROTECTED = "protected"
    PROTECTED_SLOW = "protected-slow"
    NOT_NEEDED = "not-needed"
    PENDING = "pending"
    BLOCKED = "blocked"
    EXPOSED = "exposed"


class Reason(NumberedEnum):
    """The reason code that KVM reports with a state."""

    NONE = "none"
    POLICY_OFF = "policy-off"
    CPU_NOT_AFFECTED = "cpu-not-affected"
    GUEST_KPTI = "guest-kpti"
    HOST_UNSUPPORTED = "host-unsupported"
    GUEST_32BIT = "guest-32bit"
    GUEST_LA57 = "guest-la57"
    KERNEL_IN_LOWER_HALF = "kernel-in-lower-half"
    KERNEL_ON_USER_PAGES = "kernel-on-user-pages"
    RECURSIVE_TABLES = "recursive-tables"
    UNTRACKABLE_WRITE = "untrackable-write"
    NO_ADDRESS_SPACE = "no-address-space"
    TRAMPOLINES_OFF = "trampolines-off"
    LAYOUT_CHANGED = "layout-changed"
    UNFAMILIAR_KERNEL = "unfamiliar-kernel"
    GUEST_SWITCHES_CR3 = "guest-switches-cr3"
    GUEST_WITHOUT_NX = "guest-without-nx"
    CALL_GATES = "call-gates"
    WARMING_UP = "warming-up"
    NO_MICROCODE = "no-microcode"
    GUEST_CLEARS = "guest-clears"
    NESTED_HOST = "nested-host"
    OFFLOAD_VMX = "offload-vmx"
    OFFLOAD_UNCLEARED = "offload-uncleared"


class ToolReason(StrEnum):
    """A reason code that the tools derive when KVM reports none."""

    NO_MODULES = "no-modules"
    NOT_RUNNING = "not-running"
    # The monitor is busy, KVM has no statistics, or their values are unknown to this version.
    UNREADABLE = "unreadable"
    STATS_UNSUPPORTED = "stats-unsupported"
    NOT_KVM = "not-kvm"
    NO_HOST_RECORD = "no-host-record"

    # Reasons for drift
    STOCK_QEMU = "stock-qemu"
    NOT_APPLIED = "not-applied"
    AT_START_ONLY = "at-start-only"
    NEEDS_COLD_BOOT = "needs-cold-boot"
    OUTDATED_MODULES = "outdated-modules"

    # Reasons for an MDS finding
    SHARED_SIBLINGS = "shared-siblings"
    HOST_WIDE_ONLY = "host-wide-only"

    # Reasons for a DMA finding
    NO_DEVICES = "no-devices"
    GUEST_IOMMU = "guest-iommu"
    NO_GUEST_IOMMU = "no-guest-iommu"
    DEVICE_NOT_ADMITTED = "device-not-admitted"
    NO_HOST_IOMMU = "no-host-iommu"
    NO_IOMMU_MODE = "no-iommu-mode"
    NO_INTERRUPT_REMAPPING = "no-interrupt-remapping"
    SHARED_IOMMU_GROUP = "shared-iommu-group"


class Tracking(NumberedEnum):
    NONE = "none"
    CR3 = "cr3"
    CR3_TARGET = "cr3-target"
    ROOT = "root"


class HostBits(IntFlag):
    IOCTLS = 1 << 0
    AFFECTED = 1 << 1
    SUPPORTED = 1 << 2
    VMFUNC = 1 << 3
    MBEC = 1 << 4
    MDS_AFFECTED = 1 << 5
    MD_CLEAR = 1 << 6
    NESTED = 1 << 7
    OFFLOAD = 1 << 8
    EXEMPTIONS = 1 << 9


class OffloadBits(IntFlag):
    """The vulnerabilities of the host's CPU to which a guest's CPU reports immunity."""

    MELTDOWN = 1 << 0
    MDS = 1 << 1


OFFLOAD_HAZARDS = {"meltdown": OffloadBits.MELTDOWN, "mds": OffloadBits.MDS}


class ExemptionState(NumberedEnum):
    """Whether root in the guest may exempt processes, and whether one has run exempt."""

    DENY = "deny"
    ALLOW = "allow"
    IN_USE = "in-use"


class Caveat(StrEnum):
    """A qualification of a guest's states, in order of increasing severity."""

    MELTDOWN_OFFLOAD = "meltdown-offload"
    MDS_OFFLOAD = "mds-offload"
    EXEMPTIONS_ALLOWED = "exemptions-allowed"
    EXEMPTIONS_IN_USE = "exemptions-in-use"


CAVEATS_BY_OFFLOAD = {"meltdown": Caveat.MELTDOWN_OFFLOAD, "mds": Caveat.MDS_OFFLOAD}
CAVEATS_BY_EXEMPTION_STATE: dict[str | None, Caveat] = {
    ExemptionState.ALLOW: Caveat.EXEMPTIONS_ALLOWED,
    ExemptionState.IN_USE: Caveat.EXEMPTIONS_IN_USE,
}


class ExitStatus(IntEnum):
    SAFE = 0
    ERROR = 1
    EXPOSED = 2
    UNKNOWN = 3


def get_worst_status(statuses: Iterable[ExitStatus]) -> ExitStatus:
    """Return the most severe of `statuses`, in the order ERROR, EXPOSED, UNKNOWN, SAFE."""
    severity_order = (ExitStatus.SAFE, ExitStatus.UNKNOWN, ExitStatus.EXPOSED, ExitStatus.ERROR)
    return max(statuses, key=severity_order.index, default=ExitStatus.SAFE)


def get_exit_status(states: Iterable[State]) -> ExitStatus:
    """Return the exit status for the most severe state in `states`."""
    unsafe_statuses = {State.EXPOSED: ExitStatus.EXPOSED, State.UNKNOWN: ExitStatus.UNKNOWN}
    return get_worst_status(unsafe_statuses.get(state, ExitStatus.SAFE) for state in states)


@json_keys("state", "reason")
@dataclass(frozen=True)
class Finding:
    """The state and reason code for one of Meltdown, MDS and DMA."""

    state: State
    reason: Reason | ToolReason

    def __str__(self) -> str:
        return str(self.state) if self.reason is Reason.NONE else f"{self.state} ({self.reason})"


def _parse_finding(stats: Mapping[str, int], prefix: str) -> Finding:
    return Finding(
        State.from_number(stats.get(f"{prefix}_state")) or State.UNKNOWN,
        Reason.from_number(stats.get(f"{prefix}_reason")) or ToolReason.UNREADABLE,
    )


def _parse_offload(mask: int | None) -> OffloadBits | None:
    return None if mask is None else OffloadBits(mask)


@json_keys("passthrough", "devices", "core_scheduling")
@dataclass(frozen=True)
class QemuStatus:
    """The settings that QEMU enforces. Only EPTI's QEMU reports them."""

    passthrough: PassthroughMode | None
    # The CRC-32 of the list of allowed devices.
    devices: int
    # Whether each vCPU has its own core-scheduling cookie.
    core_scheduling: bool
    # The remaining fields are None if this QEMU supports neither offload nor exemptions.
    offload: OffloadMode | None = None
    # The requirements that this QEMU's migration stream would carry.
    stream_require: bool | None = None
    stream_offload: OffloadBits | None = None

    @classmethod
    def from_stats(cls, stats: Mapping[str, int]) -> Self | None:
        if "qemu_epti_passthrough" not in stats:
            return None
        stream_require = stats.get("qemu_epti_stream_require")
        return cls(
            PassthroughMode.from_number(stats["qemu_epti_passthrough"]),
            stats.get("qemu_epti_devices", 0),
            bool(stats.get("qemu_epti_core_scheduling")),
            OffloadMode.from_number(stats.get("qemu_epti_offload")),
            None if stream_require is None else bool(stream_require),
            _parse_offload(stats.get("qemu_epti_stream_offload")),
        )


@json_keys(
    "state",
    "reason",
    "policy",
    "tracking",
    "host",
    "managed",
    "sequence",
    "mds",
    "mds_policy",
    "qemu",
    "offload",
    "exemptions",
    "caveats",
    offload="offloaded_hazards",
)
@dataclass(frozen=True)
class Status:
    """A VM's protection status. A field that KVM does not report is None."""

    state: State
    reason: Reason | ToolReason
    policy: MeltdownMode | None = None
    tracking: Tracking | None = None
    host: HostBits | None = None
    # Whether the VM runs under EPTI's QEMU.
    managed: bool | None = None
    sequence: int | None = None
    # KVM's MDS finding, which does not take sibling threads into account.
    mds: Finding | None = None
    mds_policy: MdsMode | None = None
    qemu: QemuStatus | None = None
    offload: OffloadBits | None = None
    exemptions: ExemptionState | None = None

    @property
    def offloaded_hazards(self) -> tuple[str, ...] | None:
        if self.offload is None:
            return None
        return tuple(hazard for hazard, bit in OFFLOAD_HAZARDS.items() if bit in self.offload)

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        caveats = [CAVEATS_BY_OFFLOAD[hazard] for hazard in self.offloaded_hazards or ()]
        if self.exemptions in CAVEATS_BY_EXEMPTION_STATE:
            caveats.append(CAVEATS_BY_EXEMPTION_STATE[self.exemptions])
        return tuple(caveats)

    @classmethod
    def from_stats(cls, stats: Mapping[str, int]) -> Self:
        """Parse `stats`, the complete KVM statistics of a running VM, keyed by KVM's names."""
        if stats and "epti_state" not in stats:
            return cls(State.EXPOSED, ToolReason.NO_MODULES, qemu=QemuStatus.from_stats(stats))
        meltdown = _parse_finding(stats, "epti")
        return cls(
            meltdown.state,
            meltdown.reason,
            MeltdownMode.from_number(stats.get("epti_policy")),
            Tracking.from_number(stats.get("epti_tracking")),
            HostBits(stats["epti_host"]) if "epti_host" in stats else None,
            bool(stats["epti_managed"]) if "epti_managed" in stats else None,
            stats.get("epti_sequence"),
            _parse_finding(stats, "epti_mds") if "epti_mds_state" in stats else None,
            MdsMode.from_number(stats.get("epti_mds_policy")),
            QemuStatus.from_stats(stats),
            _parse_offload(stats.get("epti_offload")),
            ExemptionState.from_number(stats.get("epti_exemptions")),
        )

    def __str__(self) -> str:
        return str(Finding(self.state, self.reason))
