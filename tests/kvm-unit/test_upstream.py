"""Upstream's kvm-unit-tests must give the same results with EPTI as on Debian's KVM.

KVM_UNIT_TESTS names a directory with their x86-64 images and their unittests.cfg.
"""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
import runner
from eptilab.bochs import MODELS
from eptilab.errors import LabError

pytestmark = pytest.mark.full

QEMU_ERROR_PATTERN = re.compile(r"^qemu-system-x86_64:(?!.* warning: )", re.MULTILINE)


def load_upstream_cases():
    if not (configured_path := os.environ.get("KVM_UNIT_TESTS")):
        return [pytest.param(None, marks=pytest.mark.skip(reason="KVM_UNIT_TESTS is not set"))]
    image_directory = Path(configured_path).resolve()
    cases = [
        pytest.param(case, id=case.name)
        for case in runner.read_cases(image_directory / "unittests.cfg", image_directory)
        if case.image.exists() and "nodefault" not in case.groups
    ]
    if not cases:
        raise LabError(f"{image_directory} has none of the images that its unittests.cfg names")
    return cases


@pytest.fixture(scope="module")
def stale_translations():
    """Some of these guests use stale translations intentionally."""
    return "on"


def summarize_result(result):
    """Return the exit status and the count of each verdict. Messages vary between runs."""
    lines = result.get_lines("PASS:", "FAIL:", "SKIP:", "XFAIL:", "XPASS:")
    return result.status, Counter(line.partition(":")[0] for line in lines)


@pytest.mark.parametrize("case", load_upstream_cases())
@pytest.mark.parametrize("model", MODELS)
def test_results_match_stock_kvm(host, read_new_warnings, case):
    try:
        host.load_kvm("stock")
        # Some guests allocate more memory than the host has, but access little of it.
        host.run("echo 1 > /proc/sys/vm/overcommit_memory")
        for path, value in case.checks.items():
            if host.run(f"cat {path}", check=False).stdout.strip() != value:
                pytest.skip(f"needs {path}={value}")
        stock_result = runner.run_qemu(host, case)
    except LabError as error:
        host.disconnect(f"test {case.name} hung or crashed the host")
        pytest.skip(f"the lab cannot run {case.name} on stock KVM: {error}")
    if stock_result.status == runner.STATUS_TIMEOUT:
        pytest.skip(f"{case.name} times out on stock KVM")
    # A QEMU error has the same exit status as a passing test.
    has_qemu_error = QEMU_ERROR_PATTERN.search(stock_result.output)
    if has_qemu_error and not stock_result.get_lines("PASS:", "FAIL:"):
        pytest.skip(f"QEMU failed before any test result: {stock_result.output[-200:]}")

    host.load_kvm("epti", ["epti=force"])
    stock_warnings = read_new_warnings()
    epti_result = runner.run_qemu(host, case)
    print(f"--- stock\n{stock_result.output}\n--- EPTI\n{epti_result.output}")
    assert summarize_result(epti_result) == summarize_result(stock_result)
    assert stock_warnings or read_new_warnings() == []
