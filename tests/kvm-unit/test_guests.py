"""Run the bare-metal guests that unittests.cfg lists."""

import re
from dataclasses import replace

import pytest
import runner
from eptilab import abi

pytestmark = pytest.mark.order_independent

CASES = runner.read_cases(runner.TEST_DIRECTORY / "unittests.cfg", runner.IMAGE_DIRECTORY)
CASES_BY_NAME = {case.name: case for case in CASES}
UNSUPPORTED_CASES = [case for case in CASES if case.name.startswith("unsupported")]
KPTI_CASES = [case for case in CASES if case.name.startswith("kpti") and case.name != "kpti"]
UNSUPPORTED_HOST_CASE = replace(
    UNSUPPORTED_CASES[0], name="unsupported-host", qemu_arguments=("-append", "unsupported-host")
)

EXCLUDED_GROUPS = {"skylake": "no-mbec", "haswell": "md-clear"}

# Stock QEMU then passes any bit of IA32_ARCH_CAPABILITIES to KVM.
FORCED_CPU_MODEL = "host,x-force-features=on,+arch-capabilities"
# The cases whose subject does not depend on MBEC run on Haswell with EPTI only with --full.
MODEL_INDEPENDENT_PREFIXES = ("atomic-stop", "kpti", "offline_vcpu", "tracking-cr3", "unsupported")

# KVM_INTERNAL_ERROR_EPTI_BLOCKED, upon which QEMU pauses the VM
BLOCKED_SUBERROR = int.from_bytes(b"EPTI")
BLOCKED_TIMEOUT_SECONDS = 4
# The stack pointer in QEMU's register dump before the first user instruction of unsupported32.c
INITIAL_USER_STACK = "ESP=00800000"


def is_repeated_on_haswell(model, case):
    return model == "haswell" and case.name.startswith(MODEL_INDEPENDENT_PREFIXES)


def parametrize_cases(cases, *models, is_full_only=lambda model, case: False):
    return pytest.mark.parametrize(
        ("model", "case"),
        [
            pytest.param(
                model,
                case,
                id=f"{model}-{case.name}",
                marks=[pytest.mark.full]
                if "nodefault" in case.groups or is_full_only(model, case)
                else [],
            )
            for model in models
            for case in cases
            if EXCLUDED_GROUPS[model] not in case.groups
        ],
    )


@pytest.fixture(scope="module", autouse=True)
def images():
    runner.build_images()


def assert_passes(result):
    print(result.output)
    assert result.get_lines("FAIL:") == []
    assert result.get_lines("SUMMARY:") == [f"SUMMARY: {len(result.get_lines('PASS:'))} tests"]
    assert result.status == runner.STATUS_PASS


def assert_blocked(host, case, policy="require", cpu_model="host"):
    """Assert that KVM blocks `case`, and return the name of the reason code."""
    result = runner.run_guest(
        host, replace(case, timeout_seconds=BLOCKED_TIMEOUT_SECONDS), policy, cpu_model
    )
    print(result.output)
    assert "user code runs" not in result.output
    assert INITIAL_USER_STACK in result.output or case.name != "unsupported32"
    assert "CPL=0" in result.output or case.name != "unsupported32-shared-page"
    assert f"KVM internal error. Suberror: {BLOCKED_SUBERROR}" in result.output
    assert result.status == runner.STATUS_TIMEOUT
    # The reason code is 0 if KVM has not published the state.
    reason = int(re.search(r"extra data\[0\]: (\w+)", result.output)[1], 16)
    assert reason != 0
    return abi.get_enum_names("reason")[reason]


# Each change of the model boots a host, so the tests on Skylake come first.
@parametrize_cases(KPTI_CASES, "skylake")
def test_require_runs_an_unsupported_guest_with_kpti(host, read_new_warnings, case):
    assert_passes(runner.run_guest(host, case, "require"))
    assert read_new_warnings() == []


@pytest.mark.parametrize("model", ["skylake"])
@pytest.mark.parametrize(
    ("case_name", "features", "expected_reason"),
    [
        ("unsupported-low-entry", "-vmx,+rdctl-no", "kernel-in-lower-half"),
        ("unsupported-low-entry", "-vmx,+mds-no", "kernel-in-lower-half"),
        ("kpti32", "-vmx,+rdctl-no,+mds-no", "offload-uncleared"),
        ("hidden", "+vmx,+rdctl-no", "offload-vmx"),
    ],
)
def test_offload_blocks_under_auto(host, read_new_warnings, case_name, features, expected_reason):
    cpu_model = f"{FORCED_CPU_MODEL},{features}"
    assert assert_blocked(host, CASES_BY_NAME[case_name], "auto", cpu_model) == expected_reason
    assert read_new_warnings() == []


@pytest.mark.parametrize("model", ["skylake"])
def test_offload_of_mds_uses_the_trap_path_for_an_unknown_exit(host, read_new_warnings):
    case = replace(CASES_BY_NAME["clearing-unknown-exit-trap-path"], checks={})
    assert_passes(runner.run_guest(host, case, "auto", f"{FORCED_CPU_MODEL},-vmx,+mds-no"))
    assert read_new_warnings() == []


@parametrize_cases(CASES, "skylake", "haswell", is_full_only=is_repeated_on_haswell)
def test_with_epti(host, read_new_warnings, case):
    assert_passes(runner.run_guest(host, case, "auto"))
    assert read_new_warnings() == []


@parametrize_cases(UNSUPPORTED_CASES, "haswell")
def test_require_blocks_an_unsupported_guest(host, read_new_warnings, case):
    assert_blocked(host, case)
    assert read_new_warnings() == []


@parametrize_cases([UNSUPPORTED_HOST_CASE], "haswell")
def test_shadow_paging_is_exposed_or_blocked(host_without_ept, read_new_warnings, case):
    assert_passes(runner.run_guest(host_without_ept, case, "auto"))
    assert_blocked(host_without_ept, case)
    assert read_new_warnings() == []


@parametrize_cases([case for case in CASES if not case.checks], "haswell")
def test_control_without_epti(host, read_new_warnings, case):
    assert_passes(runner.run_guest(host, case, "off"))
    assert read_new_warnings() == []
