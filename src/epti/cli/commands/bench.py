"""The `epti bench` commands."""

import signal
import time
from collections.abc import Sequence
from pathlib import Path

import click

from ...bench import analysis, costs, results, run_directory, samples, tables, vm
from ...bench import compare as comparison
from ...bench.configs import CONFIGS, DEFAULT_CONFIGS, NotInEffectError
from ...bench.kvm import Kvm
from ...bench.runner import Runner, Selection
from ...bench.samples import Boot
from ...bench.tables import TextTable
from ...core.errors import EptiError
from ...core.output import print_json, print_line
from .bench_calibrate import calibrate
from .common import get_local_host, print_table
from .options import is_json_output, json_option

RUNS_DIRECTORY = Path("/var/lib/epti/bench")
IMAGE_DIRECTORY = Path("/var/lib/epti/bench-image")
# The iteration multipliers. The emulator runs about 100 times slower than modelled time, so it uses
# the smaller multiplier.
HARDWARE_SCALE = 100
MODELLED_SCALE = 1

PATH_TYPE = click.Path(path_type=Path)


class DefaultRunGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        arguments = [argument for argument in args if argument != "--json"]
        if not arguments or (
            arguments[0].startswith("-") and arguments[0] not in ctx.help_option_names
        ):
            args = ["run", *args]
        return super().parse_args(ctx, args)


@click.group(cls=DefaultRunGroup)
@json_option
def bench() -> None:
    """Measure EPTI against KPTI. The default subcommand is `run`."""


bench.add_command(calibrate)


@bench.command()
@click.option("--image", "image_directory", type=PATH_TYPE, default=IMAGE_DIRECTORY,
              show_default=True,
              help="The directory that `make bench-image` builds.")  # fmt: skip
@click.option("-o", "--output", "output_directory", type=PATH_TYPE,
              help="The directory for the report."
                   f" [default: {RUNS_DIRECTORY}/DATE-TIME]")  # fmt: skip
@click.option("--config", "configs", type=click.Choice(list(CONFIGS)), multiple=True,
              help=f"A configuration to measure. Repeatable."
                   f" [default: {', '.join(DEFAULT_CONFIGS)}]")  # fmt: skip
@click.option("--rows", "row_patterns", metavar="GLOB", multiple=True,
              help="Run only these rows: SUITE or SUITE/ROW. Repeatable.")  # fmt: skip
@click.option("--boots", "boot_count", type=click.IntRange(1, 1000), default=5,
              show_default=True,
              help="Boots per configuration. A confidence interval requires 2.")  # fmt: skip
@click.option("--scale", type=click.IntRange(1, 500),
              help=f"Multiplies each row's iterations. [default: {HARDWARE_SCALE}]")  # fmt: skip
@click.option("--calibration", "calibrations", type=click.Choice(costs.CALIBRATIONS),
              multiple=True,
              help="The cycle costs to use. All except hardware require the lab.")  # fmt: skip
@click.option("--samples-only", is_flag=True, help="Write only samples.json, for `report`.")
@json_option
def run(
    image_directory: Path,
    output_directory: Path | None,
    configs: tuple[str, ...],
    row_patterns: tuple[str, ...],
    boot_count: int,
    scale: int | None,
    calibrations: tuple[str, ...],
    samples_only: bool,
) -> None:
    """Boot a guest in each configuration, run the benchmarks in it, and write a report.

    Requires root and a host without running VMs. It changes kvm_intel's parameters while it creates
    each guest, and then restores them.
    """
    get_local_host()
    calibrations = tuple(dict.fromkeys(calibrations)) or (costs.HARDWARE,)
    is_hardware = costs.HARDWARE in calibrations
    exclusive = next((name for name in calibrations if name not in costs.EVENT_CYCLES), None)
    if exclusive and len(calibrations) > 1:
        raise click.UsageError(
            f"--calibration {exclusive} excludes other calibrations,"
            f" but got {', '.join(calibrations)}"
        )
    vm.check_prerequisites(image_directory)
    selection, kvm = Selection.from_patterns(image_directory, row_patterns), Kvm()
    kvm.check_usable()
    scale = scale or (HARDWARE_SCALE if is_hardware else MODELLED_SCALE)
    output_directory = output_directory or RUNS_DIRECTORY / time.strftime("%Y%m%d-%H%M%S")
    run_directory.create_directory(output_directory)

    # The module parameters must be restored on any terminating signal.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    runner = Runner(kvm, image_directory, selection, calibrations, scale)
    completed_boots: list[Boot] = []
    try:
        _run_boots(
            runner, list(dict.fromkeys(configs or DEFAULT_CONFIGS)), boot_count, completed_boots
        )
    finally:
        if completed_boots:
            samples.save_boots(output_directory, completed_boots)
        if completed_boots and not samples_only:
            run_directory.write_run(output_directory, completed_boots)
            print_line(
                f"The report is {output_directory / run_directory.REPORT_FILE}.", stderr=True
            )
    if not completed_boots:
        raise EptiError(
            f"this host supports none of the configurations {', '.join(configs or DEFAULT_CONFIGS)}"
        )
    if not samples_only:
        print_run(completed_boots)


def _run_boots(
    runner: Runner, config_names: list[str], boot_count: int, completed_boots: list[Boot]
) -> None:
    # Interleave the configurations, so that drift in the host's speed affects each one equally.
    for boot_number in range(1, boot_count + 1):
        for config_name in list(config_names):
            print_line(f"{config_name}: boot {boot_number} of {boot_count}", stderr=True)
            try:
                completed_boots.append(runner.measure_boot(config_name))
            except NotInEffectError as error:
                print_line(f"{config_name}: skipped, since {error}", "yellow", stderr=True)
                config_names.remove(config_name)


def _print_text_table(title: str, text_table: TextTable) -> None:
    if text_table.rows:
        print_line(title, "bold")
        print_table(text_table.header, text_table.rows)
        click.echo()


def print_run(
    boots: Sequence[Boot], *, show_components: bool = False, show_event_counts: bool = False
) -> None:
    platforms = analysis.analyse_boots(boots)
    if is_json_output():
        print_json(list(analysis.generate_results(platforms)))
        return
    for platform in platforms:
        for table in platform.tables:
            calibration_prefix = "" if table.calibration == costs.HARDWARE else "modelled, "
            _print_text_table(
                f"{table.title} ({calibration_prefix}{table.calibration}) on {platform}",
                tables.build_overhead_table(table),
            )
            if show_components:
                _print_text_table(
                    "Overhead components, in percentage points", tables.build_breakdown_table(table)
                )
            if show_event_counts:
                _print_text_table("Events per operation", tables.build_event_table(table))
        _print_text_table(f"Targets on {platform}", tables.build_target_table(platform))


@bench.command()
@click.argument("run_paths", metavar="RUN...", nargs=-1, required=True, type=PATH_TYPE)
@click.option(
    "--split",
    "show_components",
    is_flag=True,
    help="Show the components of each modelled overhead.",
)
@click.option(
    "--counts", "show_event_counts", is_flag=True, help="Show the emulator's events for each row."
)
@click.option(
    "-o",
    "--output",
    "output_directory",
    type=PATH_TYPE,
    help="Also write the report to this directory.",
)
@json_option
def report(
    run_paths: tuple[Path, ...],
    show_components: bool,
    show_event_counts: bool,
    output_directory: Path | None,
) -> None:
    """Show the report of a stored run. The boots of several runs are pooled."""
    unique_paths = {path.resolve(): path for path in run_paths}
    boots = [boot for path in unique_paths.values() for boot in samples.load_boots(path)]
    if output_directory:
        run_directory.write_run(output_directory, boots)
    print_run(boots, show_components=show_components, show_event_counts=show_event_counts)


@bench.command()
@click.argument("first_path", metavar="FIRST", type=PATH_TYPE)
@click.argument("second_path", metavar="SECOND", type=PATH_TYPE)
@json_option
def compare(first_path: Path, second_path: Path) -> None:
    """Compare two runs. Each is a directory or its results.json."""
    results_by_path = {path: results.load_results(path) for path in (first_path, second_path)}
    pairs = comparison.pair_results(results_by_path[first_path], results_by_path[second_path])
    if not pairs:
        raise EptiError(f"{first_path} and {second_path} have no row in common")
    for path, run_results in results_by_path.items():
        if unpaired_rows := comparison.find_unpaired_results(run_results, pairs):
            result = unpaired_rows[0]
            example = f"{result.suite}/{result.benchmark} ({result.config}, {result.calibration})"
            print_line(
                f"rows omitted because they are only in {path}: {len(unpaired_rows)},"
                f" such as {example}",
                stderr=True,
            )
    if is_json_output():
        print_json(pairs)
        return
    verdict_colours = {"slower": "red", "faster": "green"}
    print_table(
        ["ROW", "CONFIG", "CALIBRATION", "FIRST", "SECOND", "UNIT", "CHANGE", "SECOND IS"],
        [
            [
                f"{pair.first.suite}/{pair.first.benchmark}",
                pair.first.config,
                "/".join(dict.fromkeys((pair.first.calibration, pair.second.calibration))),
                *(
                    tables.format_number(result.value, result.ci95)
                    for result in (pair.first, pair.second)
                ),
                pair.first.unit,
                "-" if pair.change is None else f"{pair.change:+.1%}",
                (pair.verdict, verdict_colours.get(pair.verdict)),
            ]
            for pair in pairs
        ],
    )
