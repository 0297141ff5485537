"""The benchmark configurations, and the checks that one is in effect."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..core.errors import EptiError
from ..core.model import ExemptionState, OffloadBits, State, Status, Tracking

# Each of these mitigations makes Linux clear the CPU's buffers.
NO_VERW_ARGUMENTS = "mds=off mmio_stale_data=off tsx_async_abort=off reg_file_data_sampling=off"
# KVM enforces offload from the value of the MSR, so any QEMU can request it. It excludes VMX.
OFFLOAD_CPU_MODEL = "host,-vmx,+arch-capabilities,+rdctl-no,x-force-features=on"
EXEMPT_LAUNCHER = "epti-guest run --exempt --"


class NotInEffectError(EptiError):
    """The host or the guest does not match a configuration."""


@dataclass(frozen=True)
class Config:
    title: str
    kpti: bool = False
    pcid: bool = True
    # EPTI's tracking mode, or None if EPTI does not protect the guest.
    tracking: Tracking | None = None
    trampolines: bool = True
    verw: bool = False
    stock: bool = False
    # Whether the guest's CPU reports immunity to Meltdown.
    offload: bool = False
    # Whether the workloads run as exempt processes.
    exempt: bool = False

    @property
    def cpu_model(self) -> str:
        return OFFLOAD_CPU_MODEL if self.offload else "host"

    @property
    def launcher(self) -> str:
        """The prefix of each command that starts a workload or its server."""
        return EXEMPT_LAUNCHER if self.exempt else ""

    def get_kernel_arguments(self) -> list[str]:
        # RHEL's kernels accept only "nopti".
        pti_argument = "pti=on" if self.kpti else "pti=off nopti"
        return [
            *([] if self.offload else [pti_argument]),
            *([] if self.pcid else ["nopcid"]),
            *([] if self.kpti and self.verw else [NO_VERW_ARGUMENTS]),
        ]

    def get_module_parameters(self) -> dict[str, str]:
        """Return kvm_intel's parameters. `force` enables EPTI on an unaffected CPU too."""
        if not self.tracking:
            return {"epti": "off", "epti_mds": "off"}
        return {
            "epti": "force",
            "epti_mds": "clear" if self.verw else "off",
            "epti_tracking": "auto" if self.tracking is Tracking.ROOT else self.tracking,
            "epti_trampolines": "Y" if self.trampolines else "N",
            "epti_exemptions": "allow" if self.exempt else "deny",
        }

    def check_host(self, has_epti: bool) -> None:
        if self.tracking and not has_epti:
            raise NotInEffectError("EPTI's modules are not loaded")
        if self.stock and has_epti:
            raise NotInEffectError("EPTI's modules are loaded")

    def check_guest(self, cpu_flags: list[str], mds_status: str, stats: Mapping[str, int]) -> None:
        """Raise NotInEffectError unless the guest's state and KVM's `stats` match this config."""
        status = Status.from_stats(stats)
        expected_state = State.PROTECTED if self.trampolines else State.PROTECTED_SLOW
        epti_clears_buffers = status.mds is not None and status.mds.state is status.state
        features = {
            "KPTI": (self.kpti, "pti" in cpu_flags),
            "PCID": (self.kpti and self.pcid, self.kpti and "pcid" in cpu_flags),
            "the guest's VERW": (self.kpti and self.verw, mds_status.startswith("Mitigation")),
            "EPTI's VERW": (
                bool(self.tracking) and self.verw,
                bool(self.tracking) and epti_clears_buffers,
            ),
            "offload": (self.offload, status.offload == OffloadBits.MELTDOWN),
            "exemption": (self.exempt, status.exemptions is ExemptionState.IN_USE),
        }
        for feature_name, (expected, actual) in features.items():
            if expected != actual:
                difference = "on, expected off" if actual else "off, expected on"
                raise NotInEffectError(f"{feature_name} is {difference}")
        if not self.tracking:
            if status.state in (State.PROTECTED, State.PROTECTED_SLOW):
                raise NotInEffectError(f"KVM reports {status}, expected no protection")
        elif (status.state, status.tracking) != (expected_state, self.tracking):
            raise NotInEffectError(
                f"KVM reports {status} with tracking '{status.tracking}',"
                f" expected {expected_state} with tracking '{self.tracking}'"
            )


BASELINE = "none"
CONFIGS = {
    BASELINE: Config("No mitigation"),
    "kpti": Config("KPTI", kpti=True),
    "kpti-nopcid": Config("KPTI without PCID", kpti=True, pcid=False),
    "epti": Config("EPTI", tracking=Tracking.ROOT),
    "epti-offload": Config("EPTI, offload", tracking=Tracking.ROOT, offload=True),
    "epti-exempt": Config("EPTI, exempt", tracking=Tracking.ROOT, exempt=True),
    "epti-cr3-target": Config("EPTI, cr3-target", tracking=Tracking.CR3_TARGET),
    "epti-cr3": Config("EPTI, cr3", tracking=Tracking.CR3),
    "epti-trap": Config("EPTI, trap path", tracking=Tracking.ROOT, trampolines=False),
    "kpti-verw": Config("KPTI with VERW", kpti=True, verw=True),
    "epti-verw": Config("EPTI with VERW", tracking=Tracking.ROOT, verw=True),
    "stock": Config("Stock KVM", stock=True),
}
DEFAULT_CONFIGS = (BASELINE, "kpti", "kpti-nopcid", "epti", "epti-offload", "epti-exempt")
