"""Run `epti bench calibrate` in a host that has the cost model and src/epti."""

import json
import statistics

import pytest
from eptilab.builders import bench_image, calibrate

from epti.bench import costs
from epti.bench.calibration import EVENT_TITLES, EXIT_INSTRUCTION_COUNT

TIMEOUT_SECONDS = 900
COST_TOLERANCE = 0.05


def run_metered(host, prices_assignment, command):
    """Run `command` with the emulator's prices set, and return its JSON and its duration."""
    (measure,) = (file for file in bench_image.build_guest_files() if file.name == "measure")
    output = host.run(
        f"{prices_assignment} ./{host.put_once(measure)} {command}", TIMEOUT_SECONDS
    ).stdout
    json_text, _, meter_record = output.partition("reading program 1 ns=")
    return json.loads(json_text), int(meter_record.split()[0]) / 1e9


def assert_costs_are_recovered(host, calibration_name, unmeasured_events=()):
    """Assert that the command measures the costs of `calibration_name`, and return its output."""
    program_name = host.put_once(calibrate.build_program())
    document, duration_seconds = run_metered(
        host,
        costs.format_environment(calibration_name),
        f"python3 -m epti bench calibrate --json --program {program_name}",
    )
    measured_cycles = {cost["event"]: cost["cycles"] for cost in document["costs"]}
    print(calibration_name, f"{duration_seconds:.2f} s", measured_cycles, document["predictions"])
    expected_cycles = {
        event: None if event in unmeasured_events else costs.EVENT_CYCLES[calibration_name][event]
        for event in EVENT_TITLES
    }
    assert measured_cycles == pytest.approx(expected_cycles, rel=COST_TOLERANCE)
    assert duration_seconds < 60
    return document


def assert_exit_instructions_are_current(host):
    """Count the host's instructions in each VM exit, with a TSC that advances only for those."""
    prices = ",".join(f"{event}:{2 * (event == 'host_instruction')}" for event in costs.EVENTS)
    output, _ = run_metered(
        host, f"PRICES={prices}", f"./{host.put_once(calibrate.build_program())}"
    )
    instruction_count = statistics.median(loop_ticks["vm_exit"] for loop_ticks in output["rounds"])
    print(f"{instruction_count} host instructions for a VM exit")
    assert instruction_count == pytest.approx(EXIT_INSTRUCTION_COUNT, rel=COST_TOLERANCE)
