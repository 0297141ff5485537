"""Run each TEST() of the C files in a separate process."""

import re

import native
import pytest

SOURCES = sorted(native.TEST_DIRECTORY.glob("test_*.c"))
TEST_NAMES = [
    name
    for source in SOURCES
    for name in re.findall(r"^TEST\((\w+)\)", source.read_text(), re.MULTILINE)
]


@pytest.fixture(scope="session")
def program():
    return native.build_program(native.TEST_DIRECTORY / "main.c", *SOURCES)


@pytest.mark.parametrize("name", TEST_NAMES)
def test_unit(program, name):
    result = native.run_program(program, name, timeout_seconds=120)
    assert result.returncode == 0, result.stdout
