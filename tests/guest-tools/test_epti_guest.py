"""Tests of epti-guest that need no virtual machine."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from eptilab import abi
from eptilab.builders import debian, guest_tools
from eptilab.paths import PROJECT_DIR
from eptilab.process import run_command

# glibc does not enforce its minimum. tests/e2e/test_guest_tools.py runs older kernels.
GLIBC_MIN_LINUX_VERSION = (3, 2)


def test_binary_is_static_and_has_no_kernel_version_check():
    readelf_output = run_command(
        debian.wrap_command("readelf", "--notes", "--program-headers", guest_tools.build_program())
    )
    assert "INTERP" not in readelf_output
    assert b"kernel too old" not in guest_tools.build_program().read_bytes()
    abi_version = re.search(r"OS: Linux, ABI: (\d+)\.(\d+)", readelf_output).groups()
    assert tuple(map(int, abi_version)) <= GLIBC_MIN_LINUX_VERSION


def test_sources_include_only_local_headers_and_the_kvm_abi_header():
    source_directory = PROJECT_DIR / "guest-tools"
    dependency_rules = run_command(
        debian.wrap_command("gcc", "-std=gnu23", "-MM", *source_directory.glob("*.c"))
    )
    header_paths = {
        Path(word).resolve() for word in dependency_rules.split() if word.endswith(".h")
    }
    assert header_paths - set(source_directory.glob("*.h")) == {PROJECT_DIR / "kvm/eptI/abi.h"}


@pytest.mark.parametrize("constant_name", ["MAGIC_EAX", "MAGIC_EDX", "OP_PROBE", "OP_READ"])
def test_emulator_constant_equals_the_lab_oracle_constant(constant_name):
    source = f"""
        #include "guest-tools/emulator.h"
        #include "lab/guest/oracle.h"
        static_assert(EMULATOR_{constant_name} == ORACLE_{constant_name});
    """
    command = debian.wrap_command(
        "gcc", "-std=gnu23", "-fsyntax-only", f"-I{PROJECT_DIR}", "-xc", "-"
    )
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("enum_name", ["policy", "mds", "state", "reason"])
def test_name_tables_cover_every_kvm_enum_value(enum_name):
    source = (PROJECT_DIR / "guest-tools/names.h").read_text()
    names_by_constant = dict(
        re.findall(rf'\[KVM_EPTI_{enum_name.upper()}_(\w+)\] = "(.*)"', source)
    )
    assert names_by_constant == {
        name.upper().replace("-", "_"): name for name in abi.get_enum_names(enum_name).values()
    }


def test_cost_reports_a_median_between_low_and_high_for_each_call():
    calls = json.loads(
        run_command([guest_tools.build_program(), "cost", "--json", "--samples", "500"])
    )["calls"]
    assert {"getpid", "open", "read", "close", "fork", "mmap-1", "munmap-1g"} <= set(calls)
    assert all(call["low"] <= call["median"] <= call["high"] for call in calls.values())
    assert calls["fork"]["median"] > calls["getpid"]["median"] > 0


@pytest.mark.parametrize("sample_count", ["9", "-10", "ten", "10000001"])
def test_invalid_sample_count_is_rejected(sample_count):
    command = [guest_tools.build_program(), "tlb", "--samples", sample_count]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert f"--samples must be from 10 to 10000000, not '{sample_count}'" in result.stderr
