"""Rank a tenant's workloads by the VM exits that EPTI causes. docs/figures.md has the method."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import batched
from math import ceil
from pathlib import Path

from eptilab import bochs
from eptilab.abi import Status
from eptilab.agent import DEFAULT_TIMEOUT_SECONDS
from eptilab.builders import debian, extras
from eptilab.errors import LabError
from eptilab.guest import Guest, GuestConfig, start_guest
from eptilab.host import Host, HostConfig, emulated_host
from eptilab.process import print_progress, run_command

LIBRARY_DIR = "usr/lib/x86_64-linux-gnu"
LOADER_NAME = "ld-linux-x86-64.so.2"
TRACING_DIR = "/sys/kernel/tracing"
STRESSOR_PREFIX = "stress-ng/"
# Stressors run concurrently in groups, for one emulated second.
STRESSOR_GROUP_SIZE = 12
STRESSOR_TIMEOUT_SECONDS = 6
STRESSOR_WALL_TIMEOUT_SECONDS = 1200
# A group with more exits than this is divided, to find the stressors that cause them.
MAX_GROUP_EXIT_COUNT = 50
REPETITION_COUNT = 20
SMI_WORKLOAD = "smi"

SETUP_SCRIPT = f"""
mkdir -p /lib64 /dev/shm; ln -s /job/{LOADER_NAME} /lib64; mount -t tracefs none {TRACING_DIR}
echo 0 > /proc/sys/kernel/printk; ip link set lo up
"""

# Each command is one operation.
SHELL_WORKLOADS = {
    "container": "unshare -m -u -i -n -p -r -f --mount-proc true",
    "32-bit": "busybox sh -c 'ls -l /bin | gzip | gunzip | awk \"{ n += NF }\"'",
    "tracepoints": f"cd {TRACING_DIR}/events; for value in 1 0; do"
    " echo $value | tee raw_syscalls/enable exceptions/enable irq_vectors/enable; done",
}


@dataclass(frozen=True)
class Workload:
    name: str
    # Returns the number of operations.
    run: Callable[[Guest], int]
    stressors: Sequence[str] = ()


@dataclass(frozen=True)
class Measurement:
    name: str
    operation_count: int
    stat_deltas: dict[str, int]
    status: Status

    @property
    def exit_count(self) -> int:
        """Return EPTI's exits without exec grants, which occur once for each page of code."""
        return self.stat_deltas["epti_exits"] - self.stat_deltas["epti_exec_grants"]

    @property
    def exits_per_operation(self) -> float:
        return self.exit_count / max(self.operation_count, 1)

    def __str__(self) -> str:
        counts = ", ".join(
            f"{name.removeprefix('epti_')} {delta}"
            for name, delta in self.stat_deltas.items()
            if delta and name.startswith("epti_")
        )
        return (
            f"{self.name:36} {self.operation_count:8} {self.exits_per_operation:10.3f}"
            f"  {self.status.state:14}  {counts}"
        )


def run_loader(root: Path, *arguments: str | Path) -> str:
    """Run the dynamic loader of the package tree `root`, with that tree's libraries."""
    library_directory = root / LIBRARY_DIR
    return run_command(
        [library_directory / LOADER_NAME, "--library-path", library_directory, *arguments]
    )


def list_guest_files() -> list[Path]:
    """Return stress-ng with its shared libraries, and a 32-bit BusyBox."""
    root = extras.extract_packages("stress-ng")
    program, loader = root / "usr/bin/stress-ng", root / LIBRARY_DIR / LOADER_NAME
    loader_output = run_loader(root, "--list", program)
    libraries = [Path(path) for path in re.findall(r"\.so\S* => (\S+)", loader_output)]
    options = ["--variant=extract", "--architectures=i386", "--include=busybox-static"]
    root_32bit = debian.ensure_root("extras", options, "fetching a 32-bit BusyBox", options)
    return [program, loader, *libraries, root_32bit / "usr/bin/busybox"]


def repeat_command(command: str, guest: Guest) -> int:
    guest.run(f"set -e; for index in $(seq {REPETITION_COUNT}); do {command}; done > /dev/null")
    return REPETITION_COUNT


def trace_system_calls(guest: Guest) -> int:
    call_count = 1000
    guest.run(
        f"cd {TRACING_DIR}; echo function > current_tracer;"
        f" echo | probe repeat syscall {call_count}; echo nop > current_tracer"
    )
    return call_count


def inject_nmis(guest: Guest) -> int:
    """Interrupt a busy process, as perf does. Neither CPU model has performance counters."""
    process = guest.start("echo started; while :; do :; done")
    process.read_line()
    for _ in range(REPETITION_COUNT):
        guest.qmp.execute("inject-nmi")
    process.kill()
    process.wait(check=False)
    return REPETITION_COUNT


def read_efi_variables(guest: Guest) -> int:
    """Read variables that the firmware keeps in SMM, and return the number of SMIs."""
    guest.run("mount -t efivarfs efivars /mnt")
    count_command = "dd if=/dev/cpu/0/msr bs=8 count=1 skip=52 iflag=skip_bytes | od -An -td8"
    initial_count = int(guest.run(count_command).stdout)
    guest.run("cat /mnt/* > /dev/null")
    return int(guest.run(count_command).stdout) - initial_count


def run_stressors(stressors: Sequence[str], guest: Guest) -> int:
    options = " ".join(f"--{name} 1" for name in stressors)
    output = guest.run(
        f"cd /tmp; LD_LIBRARY_PATH=/job timeout -s KILL {STRESSOR_TIMEOUT_SECONDS} stress-ng"
        f" {options} --verify --metrics-brief --oom-avoid --timeout 1 > /stress-ng.log 2>&1;"
        " killall -9 stress-ng; rm -rf tmp-stress-ng-*; grep -e metrc: -e fail: /stress-ng.log",
        STRESSOR_WALL_TIMEOUT_SECONDS,
        check=False,
    ).stdout
    for line in re.findall(r"^stress-ng: fail:.*", output, re.MULTILINE)[:3]:
        print_progress(line)
    return sum(map(int, re.findall(r"metrc: \[\d+\] \S+ +(\d+) ", output)))


def group_stressors(stressors: Sequence[str], group_size: int) -> list[Workload]:
    return [
        Workload(
            STRESSOR_PREFIX + "..".join(dict.fromkeys((group[0], group[-1]))),
            partial(run_stressors, group),
            group,
        )
        for group in batched(stressors, group_size, strict=False)
    ]


def select_workloads(stress_ng: Path, patterns: Sequence[str]) -> list[Workload]:
    def is_selected(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    root = stress_ng.parents[2]
    stressors = run_loader(root, stress_ng, "--stressors").split()
    functions: dict[str, Callable[[Guest], int]] = {
        **{name: partial(repeat_command, command) for name, command in SHELL_WORKLOADS.items()},
        "ftrace": trace_system_calls,
        "nmi": inject_nmis,
        SMI_WORKLOAD: read_efi_variables,
    }
    return [
        *(Workload(name, function) for name, function in functions.items() if is_selected(name)),
        *group_stressors(
            [name for name in stressors if is_selected(STRESSOR_PREFIX + name)], STRESSOR_GROUP_SIZE
        ),
    ]


def build_smm_config(host: Host) -> GuestConfig:
    firmware_directory = extras.extract_packages("ovmf") / "usr/share/OVMF"
    code, variables = (
        host.put_once(firmware_directory / f"OVMF_{name}.fd")
        for name in ("CODE_4M.secboot", "VARS_4M")
    )
    # fmt: off
    qemu_arguments = [
        "-machine", "q35,smm=on", "-global", "cfi.pflash01.secure=on",
        "-drive", f"if=pflash,format=raw,readonly=on,file={code}",
        "-drive", f"if=pflash,format=raw,snapshot=on,file={variables}",
    ]
    # fmt: on
    return GuestConfig(memory_mib=320, qemu_arguments=qemu_arguments, modules=["efivarfs", "msr"])


def measure_workloads(
    host: Host, config: GuestConfig, pending: list[Workload]
) -> Iterator[Measurement]:
    """Boot one guest, and run and remove the workloads in `pending` until one of them fails."""
    with start_guest(host, config) as guest:
        if config.qemu_arguments:
            # The firmware writes to the agent's serial line.
            guest.expect_new_agent()
        guest.wait_until_ready(4 * DEFAULT_TIMEOUT_SECONDS)
        guest.run(SETUP_SCRIPT)
        stats = guest.stats()
        while pending:
            workload = pending.pop(0)
            try:
                operation_count = workload.run(guest)
            except LabError as error:
                print_progress(f"{workload.name} failed: {error}")
                return
            previous_stats, stats = stats, guest.stats()
            deltas = {key: value - previous_stats[key] for key, value in stats.items()}
            measurement = Measurement(
                workload.name, operation_count, deltas, Status.from_stats(stats)
            )
            print_progress(str(measurement))
            if len(workload.stressors) > 1 and measurement.exit_count > MAX_GROUP_EXIT_COUNT:
                pending[:0] = group_stressors(workload.stressors, ceil(len(workload.stressors) / 2))
            else:
                yield measurement


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-exits BENCH=", description=__doc__)
    parser.add_argument("--cpu", choices=bochs.MODELS, default="skylake")
    parser.add_argument(
        "workloads", nargs="*", default=["*"], metavar="GLOB", help="such as 'stress-ng/sig*'"
    )
    args = parser.parse_args()

    files = list_guest_files()
    workloads = select_workloads(files[0], args.workloads)
    if not workloads:
        parser.error(f"no workload matches {' '.join(args.workloads)}")

    smi_workloads = [workload for workload in workloads if workload.name == SMI_WORKLOAD]
    other_workloads = [workload for workload in workloads if workload.name != SMI_WORKLOAD]
    measurements: list[Measurement] = []
    with emulated_host(HostConfig(args.cpu)) as host:
        for config, pending in (
            (GuestConfig("6.12-generic", memory_mib=640, files=files), other_workloads),
            (build_smm_config(host), smi_workloads),
        ):
            while pending:
                measurements += measure_workloads(host, config, pending)

    print(f"{'WORKLOAD':36} {'OPS':>8} {'EXITS/OP':>10}  {'STATE':14}  STATISTICS")
    for measurement in sorted(measurements, key=lambda item: -item.exits_per_operation):
        print(measurement)


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"bench: {error}")
