"""A fake host for `epti bench calibrate`, whose epti-calibrate prints synthetic loop times."""

import json

from epti.bench import calibration

TSC_MHZ = 2000
# These differ from every cost of the model.
HOST_CYCLES = {
    "vmfunc": 140,
    "cr3_write": 230,
    "syscall": 35,
    "verw": 600,
    "vm_exit": 900,
    "tlb_miss": 25,
    "invalidation": 170,
    "instruction": 0.8,
}
LOOP_OVERHEAD_CYCLES = 1.5
LOAD_CYCLES = 9


def build_round(event_cycles=HOST_CYCLES, core_mhz=3000, clears_buffers=True):
    """Return the loop times of a CPU with `event_cycles`, in ticks of a TSC at TSC_MHZ."""
    exit_cycles = event_cycles["vm_exit"] + clears_buffers * event_cycles["verw"]
    net_cycles = {
        "empty": 0,
        **{
            event: event_cycles[event]
            for event in ("vmfunc", "cr3_write", "syscall", "verw", "invalidation")
            if event in event_cycles
        },
        "vm_exit": exit_cycles + calibration.EXIT_INSTRUCTION_COUNT * event_cycles["instruction"],
    }
    loop_cycles = {
        **{loop: cycles + LOOP_OVERHEAD_CYCLES for loop, cycles in net_cycles.items()},
        "instruction": event_cycles["instruction"],
        "add": 1,
        "multiply": 3,
        "tlb_hit": LOAD_CYCLES,
        "tlb_miss": LOAD_CYCLES + event_cycles["tlb_miss"],
    }
    return {loop: cycles * TSC_MHZ / core_mhz for loop, cycles in loop_cycles.items()}


class CalibrationHost:
    def __init__(self, fake_host, monkeypatch):
        self.fake_host = fake_host
        self.program = fake_host.get_path(str(calibration.PACKAGE_PROGRAM))
        monkeypatch.setattr(calibration, "PACKAGE_PROGRAM", self.program)
        monkeypatch.setattr(calibration, "CHECKOUT_PROGRAM", fake_host.get_path("/checkout"))
        self.set_parameter("ept", "Y")
        self.set_cpu_flags("pcid md_clear")
        self.set_rounds([build_round()] * 5)

    def set_parameter(self, name, value):
        self.fake_host.write_file(f"{calibration.PARAMETER_DIRECTORY}/{name}", f"{value}\n")

    def set_cpu_flags(self, flags):
        self.fake_host.write_file("/proc/cpuinfo", f"model name\t: Test CPU\nflags\t: {flags}\n")

    def set_script(self, script):
        self.program.parent.mkdir(parents=True, exist_ok=True)
        self.program.write_text(f"#!/bin/sh\n{script}\n")
        self.program.chmod(0o755)

    def set_rounds(self, rounds):
        self.set_script(f"echo '{json.dumps({'tsc_khz': TSC_MHZ * 1000, 'rounds': rounds})}'")
