"""Tests of src/epti that need no emulator."""

from types import SimpleNamespace

import pytest
from fake_host import FakeHost
from fake_libvirt import FakeLibvirt

from epti.cli import main


@pytest.fixture
def epti(capsys):
    """Return a function that runs `epti` in-process, and returns its exit status and output."""

    def run_command(*arguments):
        exit_status = main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=exit_status, out=stdout, err=stderr)

    return run_command


@pytest.fixture
def fake_host(tmp_path, monkeypatch):
    return FakeHost(tmp_path / "host", monkeypatch)


@pytest.fixture
def fake_libvirt(fake_host, monkeypatch):
    test_driver = FakeLibvirt(monkeypatch)
    yield test_driver
    test_driver.remove_domains()
    test_driver.connection.close()
