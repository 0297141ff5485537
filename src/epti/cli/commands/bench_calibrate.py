"""The `epti bench calibrate` command."""

from pathlib import Path

import click

from ...bench import calibration
from ...bench.calibration import HostCalibration
from ...bench.costs import EVENT_CYCLES
from ...core.output import print_json, print_line
from .common import get_local_host, print_table
from .options import is_json_output, json_option


@click.command()
@click.option("--program", type=click.Path(path_type=Path),
              help="The program that runs the guest. [default: the one that `make calibrate` has"
                   f" built in this checkout, or else {calibration.PACKAGE_PROGRAM}]")  # fmt: skip
@json_option
def calibrate(program: Path | None) -> None:
    """Measure this host's cycle costs, and predict EPTI's overhead from them.

    Runs a small guest of its own for a few seconds at most, beside any running guests, and changes
    no setting. Requires access to /dev/kvm. On stock KVM it measures everything except VMFUNC.
    """
    host_calibration = calibration.calibrate_host(get_local_host(), program)
    if is_json_output():
        print_json(host_calibration)
    else:
        _print_calibration(host_calibration)


def _format_value(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)


def _print_calibration(host_calibration: HostCalibration) -> None:
    print_line(f"Cycle costs on {host_calibration.cpu}", "bold")
    print_table(
        ["EVENT", "CYCLES", "IQR", "NS", *(f"MODEL ({name})" for name in EVENT_CYCLES)],
        [
            [
                calibration.EVENT_TITLES[cost.event],
                *(
                    _format_value(value, ".2f" if cost.event == "instruction" else ".1f")
                    for value in (cost.cycles, cost.interquartile_range, cost.nanoseconds)
                ),
                *(f"{cycles:g}" for cycles in cost.model_cycles.values()),
            ]
            for cost in host_calibration.costs
        ],
    )
    clock_name = "core" if host_calibration.clock == "core" else "TSC"
    print_line(f"The {clock_name} ran at {host_calibration.clock_mhz:,.0f} MHz.")
    click.echo()
    print_line("Predicted overhead", "bold")
    print_table(
        ["WORKLOAD", "KPTI", "EPTI", "SHARE"],
        [
            [
                prediction.workload,
                _format_value(prediction.kpti_overhead, "+.1%"),
                _format_value(prediction.epti_overhead, "+.1%"),
                _format_value(prediction.share, ".2f"),
            ]
            for prediction in host_calibration.predictions
        ],
    )
    print_line("SHARE is EPTI's overhead divided by that of KPTI with PCID.")
    print_line(f"The event counts are modelled, from {host_calibration.counts_source}.")
    for note in host_calibration.notes:
        print_line(note, "yellow")
