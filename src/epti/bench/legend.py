"""The explanations of benchmark results, for report.html and the dashboard."""

from . import costs
from .analysis import MIXES, SLOW_PATHS
from .configs import BASELINE

CONFIG_NOTES = {
    BASELINE: "No mitigation. The baseline of each percentage.",
    "kpti": "The guest protects itself with KPTI, and uses PCID.",
    "kpti-nopcid": "KPTI without PCID, so each kernel entry and exit flushes the TLB.",
    "epti": "EPTI protects a guest without KPTI, in the default tracking mode.",
    "epti-offload": "EPTI protects a guest that leaves KPTI off, because its CPU reports immunity.",
    "epti-exempt": "EPTI, with the workload exempt from isolation. An exempt process can read the"
    " kernel, so this is not the protection that KPTI gives.",
    "epti-cr3-target": "EPTI, with a VM exit for each CR3 load except of four frequent values.",
    "epti-cr3": "EPTI, with a VM exit for each CR3 load.",
    "epti-trap": "EPTI without trampolines, so each kernel entry and exit takes a VM exit.",
    "kpti-verw": "KPTI, and the guest clears the CPU's buffers against MDS.",
    "epti-verw": "EPTI, which also clears the CPU's buffers against MDS.",
    "stock": "No mitigation, on KVM modules without EPTI.",
}
CALIBRATION_NOTES = {
    **{
        name: f"Modelled, with {cycles['cr3_write']:g} cycles for a CR3 write and"
        f" {cycles['vmfunc']:g} for a VMFUNC."
        for name, cycles in costs.EVENT_CYCLES.items()
    },
    costs.INSTRUCTIONS: "Modelled without cycle costs: 400 instructions are a microsecond.",
    costs.HARDWARE: "Measured on a real host.",
}
SUITE_NOTES = {
    "apps": "Time for one request, transaction or file, or for 1 KiB under gzip. Server and load"
    " generator share the guest's one vCPU.",
    MIXES: "Time for one process's turn in a ring of pipes. Under epti-exempt, one of two processes"
    " is exempt, or all 16.",
    "calls": "From epti-guest cost, in TSC cycles.",
    "tlb": "From epti-guest tlb: how often a load misses the TLB after a system call.",
    SLOW_PATHS: "Time for one operation. Under the cost model, a neighbor and the system call"
    " alternate on one CPU, so only the other calibrations show their contention.",
    "after-boot": "100 system calls, 16 page faults and a fork, by the time since init began.",
    "after-migration": "The same request, by the time since the guest resumed.",
}
MODEL_NOTICE = (
    "These figures are modelled, and nothing here ran on real hardware. An emulator counted"
    " events and advanced the clock by fixed cycle costs. It has no caches, branch prediction or"
    " speculation. The intervals show the variation between boots, not the model's error."
)
