"""Run `epti bench` in the lab's emulated hosts, and merge the samples. See docs/bench.md."""

import argparse
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from eptilab import bench_host, bochs
from eptilab.arguments import parse_positive_int
from eptilab.builders import bench_image, kernels, modules
from eptilab.errors import LabError
from eptilab.host import EmulatedHost, HostConfig, emulated_host
from eptilab.paths import BUILD_DIR
from eptilab.process import print_progress

from epti import cli
from epti.bench import costs, run_directory, samples
from epti.bench.analysis import MIXES, SLOW_PATHS
from epti.bench.configs import CONFIGS, DEFAULT_CONFIGS
from epti.bench.runner import Selection
from epti.bench.samples import Boot
from epti.bench.targets import TARGET_SUITES
from epti.core.errors import EptiError

CALIBRATIONS = tuple(costs.EVENT_CYCLES)
MAIN_CONFIGS = ("none", "kpti", "epti")
DEFAULT_SUITES = (*TARGET_SUITES, "calls", "tlb")
FULL_BOOT_COUNT = 5
# The wall-clock timeout of one boot that runs every row.
BOOT_TIMEOUT_SECONDS = 1200


@dataclass(frozen=True)
class ConfigGroup:
    """Configurations that run the same `rows`.

    If `rows` is empty, all suites that are not optional run.
    """

    configs: Sequence[str]
    rows: Sequence[str] = ()
    calibrations: Sequence[str] = CALIBRATIONS
    boot_count: int = 3
    scale: int = 1

    @property
    def uses_cost_model(self) -> bool:
        return costs.INSTRUCTIONS not in self.calibrations

    def split_by_host(self) -> list[Self]:
        """Split off the calibration `instructions`, which needs a host without the cost model."""
        partitions = (
            [name for name in self.calibrations if name != costs.INSTRUCTIONS],
            [name for name in self.calibrations if name == costs.INSTRUCTIONS],
        )
        return [
            replace(self, calibrations=calibration_names)
            for calibration_names in partitions
            if calibration_names
        ]


# The groups for each CPU model and guest kernel. The report summarises the first entry.
type Plan = dict[tuple[str, str], Sequence[ConfigGroup]]

# The default plan has the configurations that the targets need.
DEFAULT_PLAN: Plan = {
    ("skylake", "6.12"): (
        ConfigGroup(("epti-offload",), TARGET_SUITES),
        ConfigGroup(("epti-exempt",), (*TARGET_SUITES, MIXES)),
        ConfigGroup(("epti",), (*DEFAULT_SUITES, MIXES)),
        ConfigGroup(("none", "kpti"), DEFAULT_SUITES),
        ConfigGroup(("kpti-nopcid",), DEFAULT_SUITES, boot_count=2),
        ConfigGroup(("stock",), ["lmbench"], boot_count=2),
    ),
}
SLOW_PATH_GROUP = ConfigGroup(MAIN_CONFIGS, [SLOW_PATHS], (*CALIBRATIONS, costs.INSTRUCTIONS))
FULL_PLAN: Plan = {
    **{
        (cpu, "6.12"): [ConfigGroup(tuple(CONFIGS)), SLOW_PATH_GROUP]
        for cpu in ("skylake", "haswell")
    },
    **{("skylake", kernel): [ConfigGroup(DEFAULT_CONFIGS)] for kernel in ("6.1", "5.10")},
}


def run_group(host: EmulatedHost, group: ConfigGroup, label: str) -> list[Boot]:
    """Boot each configuration of `group` once in `host`, and return the boots that succeeded."""
    options = {"--config": group.configs, "--rows": group.rows, "--calibration": group.calibrations}
    arguments = ["--scale", str(group.scale)]
    arguments += [
        argument
        for name, values in options.items()
        for value in values
        for argument in (name, value)
    ]
    command = f"{bench_host.BENCH_COMMAND} --boots 1 --samples-only {shlex.join(arguments)}"
    incomplete_line = bytearray()

    def print_progress_lines(output_chunk: bytes) -> None:
        *lines, incomplete_line[:] = (incomplete_line + output_chunk).split(b"\n")
        for line in lines:
            print_progress(f"{label}: {line.decode(errors='replace')}")

    # Keep the successful boots even if the command fails. main() reports the missing boots.
    samples_path = f"{bench_host.RESULTS_DIR}/{samples.SAMPLES_FILE}"
    process = host.start(
        f"rm -f {samples_path}; {command}; test -e {samples_path}", stderr=print_progress_lines
    )
    if process.wait(BOOT_TIMEOUT_SECONDS * group.scale * len(group.configs), check=False).status:
        return []
    with tempfile.NamedTemporaryFile() as local_copy:
        Path(local_copy.name).write_bytes(host.read(samples_path))
        return samples.load_boots(Path(local_copy.name))


def run_round(cpu: str, kernel: str, groups: Sequence[ConfigGroup]) -> list[Boot]:
    """Boot each configuration of `groups`, which have equal `uses_cost_model`, in a new host.

    With one host per round, the confidence intervals include the variation between hosts.
    """
    boots = []
    cost_model = groups[0].uses_cost_model
    config = HostConfig(
        cpu, cpus=1 if cost_model else 2, kvm="none", md_clear=True, cost_model=cost_model
    )
    with emulated_host(config) as host:
        bench_host.install_image(host, kernel)
        for kvm_variant in ("epti", "stock"):
            for group in groups:
                is_stock = kvm_variant == "stock"
                if configs := [name for name in group.configs if CONFIGS[name].stock == is_stock]:
                    host.load_kvm(kvm_variant)
                    boots += run_group(host, replace(group, configs=configs), f"{cpu}, {kernel}")
    return [replace(boot, cpu=cpu) for boot in boots]


def list_rounds(groups: Sequence[ConfigGroup]) -> list[list[ConfigGroup]]:
    """Return the groups that each host runs."""
    rounds = (
        [
            candidate_group
            for candidate_group in groups
            if round_index < candidate_group.boot_count
            and candidate_group.uses_cost_model == cost_model
        ]
        for round_index in range(max(group.boot_count for group in groups))
        for cost_model in (True, False)
    )
    return [round_groups for round_groups in rounds if round_groups]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench BENCH=", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--full", action="store_true", help="every row and configuration, and older kernels"
    )
    add_argument(
        "--boots",
        type=parse_positive_int,
        help=f"boots per configuration (2 or 3; {FULL_BOOT_COUNT} with --full)",
    )
    add_argument(
        "--scale", type=parse_positive_int, default=1, help="multiplies the work in each row"
    )
    add_argument(
        "--jobs",
        type=parse_positive_int,
        default=min(os.cpu_count() or 1, 6),
        help="concurrent emulators",
    )
    add_argument(
        "--output", type=Path, default=BUILD_DIR / "bench", help="output directory (build/bench)"
    )
    add_argument("--split", action="store_true", help="print the components of each overhead")
    add_argument("--counts", action="store_true", help="print the emulator's events for each row")

    add_argument = parser.add_argument_group("custom selection, instead of the matrix").add_argument
    add_argument(
        "--config", nargs="+", choices=CONFIGS, metavar="NAME", help=f"any of {', '.join(CONFIGS)}"
    )
    add_argument("--rows", nargs="+", metavar="GLOB", help="SUITE or SUITE/ROW")
    add_argument("--calibration", nargs="+", choices=(*CALIBRATIONS, costs.INSTRUCTIONS))
    add_argument("--cpu", nargs="+", choices=bochs.MODELS)
    add_argument(
        "--kernel", nargs="+", help=f"a bzImage, or any of {', '.join(kernels.DEBIAN_KERNELS)}"
    )
    return parser.parse_args()


def choose_plan(args: argparse.Namespace) -> Plan:
    if not (args.config or args.rows or args.calibration or args.cpu or args.kernel):
        return FULL_PLAN if args.full else DEFAULT_PLAN
    configs = dict.fromkeys(args.config or (CONFIGS if args.full else DEFAULT_CONFIGS))
    group = ConfigGroup(tuple(configs), args.rows or (), args.calibration or CALIBRATIONS)
    default_cpu, default_kernel = next(iter(DEFAULT_PLAN))
    cpus, kernel_names = args.cpu or [default_cpu], args.kernel or [default_kernel]
    return {(cpu, kernel): [group] for cpu in cpus for kernel in kernel_names}


def main() -> int:
    args = parse_arguments()
    boot_count = args.boots or (args.full and FULL_BOOT_COUNT)
    plan = {
        platform_key: [
            replace(host_group, boot_count=boot_count or group.boot_count, scale=args.scale)
            for group in groups
            for host_group in group.split_by_host()
        ]
        for platform_key, groups in choose_plan(args).items()
    }
    modules.build_modules()
    for (_, kernel), groups in plan.items():
        Selection.from_patterns(bench_image.build_image(kernel), groups[0].rows)
    run_directory.create_directory(args.output)

    start_time = time.monotonic()
    completed_boots: list[Boot] = []
    pool = ThreadPoolExecutor(args.jobs)
    try:
        round_futures = [
            pool.submit(run_round, *platform_key, round_groups)
            for platform_key, groups in plan.items()
            for round_groups in list_rounds(groups)
        ]
        for future in round_futures:
            try:
                completed_boots += future.result()
            except LabError as error:
                print_progress(str(error))
            if completed_boots:
                run_directory.write_run(args.output, completed_boots)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

    planned_count = sum(
        group.boot_count * len(group.configs) for groups in plan.values() for group in groups
    )
    if len(completed_boots) < planned_count:
        raise LabError(
            f"only {len(completed_boots)} of {planned_count} boots succeeded;"
            " see the messages above"
        )
    report_options = [f"--{name}" for name in ("split", "counts") if getattr(args, name)]
    exit_status = cli.main(["bench", "report", str(args.output), *report_options])
    report_path = args.output / run_directory.REPORT_FILE
    print_progress(f"{time.monotonic() - start_time:.0f} s; the report is {report_path}")
    return exit_status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (EptiError, LabError) as error:
        sys.exit(f"bench: {error}")
