"""Configure and run a machine in Bochs."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .builders import debian
from .builders.bochs_binary import build_bochs
from .errors import LabError
from .process import Command

HASWELL = "corei7_haswell_4770"
SKYLAKE = "corei7_skylake_x"
MODELS = {"haswell": HASWELL, "skylake": SKYLAKE}

# The number of instructions per emulated second, which is also the TSC frequency in Hz.
INSTRUCTIONS_PER_SECOND = 400_000_000
# With the cost model, a tick is one cycle of the Core i7-7700, the source of the cycle costs.
COST_MODEL_HZ = 3_600_000_000


@dataclass(frozen=True)
class Machine:
    """An emulated PC.

    `devices` contains additional bochsrc lines for disks, serial ports and the boot order.
    """

    model: str = SKYLAKE
    cpus: int = 1
    memory_mib: int = 64
    devices: Sequence[str] = ()
    # Whether the CPU has the microcode with which VERW clears its buffers.
    md_clear: bool = False
    cost_model: bool = False
    # Whether the host kernel is instrumented. If true, Bochs extends the timeout for flushing stale
    # translations.
    slow_host: bool = False
    # Whether CPUID.1:ECX[31] is set, which indicates to the kernel that it runs in a VM.
    hypervisor_bit: bool = False

    def __post_init__(self) -> None:
        if self.cost_model and self.cpus != 1:
            raise LabError(f"cost_model requires cpus=1, but cpus={self.cpus}")

    def get_environment(self) -> list[str]:
        """Return the NAME=VALUE environment variables that configure the patched Bochs."""
        variables = [
            # Make malloc request transparent huge pages for the RAM and the instruction cache.
            "GLIBC_TUNABLES=glibc.malloc.hugetlb=1",
            f"BOCHS_MD_CLEAR={self.md_clear:d}",
            f"BOCHS_COST_MODEL={self.cost_model:d}",
            f"BOCHS_SLOW_HOST={self.slow_host:d}",
            f"BOCHS_HYPERVISOR_BIT={self.hypervisor_bit:d}",
        ]
        # Benchmarks disable the checks for stale translations, which only add run time.
        return [*variables, "BOCHS_STALE=off"] if self.cost_model else variables

    def format_bochsrc(self) -> str:
        ticks_per_second = COST_MODEL_HZ if self.cost_model else INSTRUCTIONS_PER_SECOND
        lines = [
            "display_library: nogui",
            "romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot",
            "vgaromimage: file=/usr/share/vgabios/vgabios.bin",
            f"cpu: model={self.model}, count={self.cpus}, ips={ticks_per_second}, quantum=32,"
            " ignore_bad_msrs=1, reset_on_triple_fault=0",
            # block_size is in KiB. Bochs's startup time is quadratic in the number of blocks.
            f"memory: guest={self.memory_mib}, host={self.memory_mib}, block_size=1024",
            "pci: enabled=1, chipset=i440fx",
            "clock: sync=none, time0=utc",
            "speaker: enabled=0",
            "log: bochs.log",
            "panic: action=fatal",
            # Bochs counts every EPT violation as an error.
            "error: action=ignore",
            *self.devices,
        ]
        return "\n".join(lines) + "\n"


@contextmanager
def run_machine(machine: Machine, run_directory: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run `machine` for the duration of the context.

    bochsrc, bochs.log and bochs.out are written to `run_directory`.
    """
    bochs_path = build_bochs()
    (run_directory / "bochsrc").write_text(machine.format_bochsrc())
    bochs_command: Command = ("env", *machine.get_environment(), bochs_path, "-q", "-f", "bochsrc")
    command = debian.wrap_command(
        *bochs_command, shared_paths=[bochs_path, run_directory], cwd=run_directory
    )
    with (
        (run_directory / "bochs.out").open("wb") as output_file,
        subprocess.Popen(
            command,
            cwd=run_directory,
            stdin=subprocess.DEVNULL,
            stdout=output_file,
            stderr=output_file,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
