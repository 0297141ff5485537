"""Test pytest's option --resume on a small suite in a temporary git repository."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import os, pathlib, signal, pytest

def log_call(name):
    with open("calls.log", "a") as log_file:
        print(name, file=log_file)
    if os.environ.get("KILL") == name:
        os.kill(os.getpid(), signal.SIGKILL)
    assert os.environ.get("FAIL") != name

@pytest.fixture(scope="module", params=["a", "b"])
def host(request):
    yield [request.param]
    assert os.environ.get("FAIL") != f"teardown-{request.param}"

def test_plain():
    log_call("plain")

def test_write(host):
    log_call(f"write-{host[0]}")
    host.append("written")

def test_read(host):
    log_call(f"read-{host[0]}")
    assert "written" in host

def test_skip(host):
    pytest.skip("no device")
"""
GROUP_A, GROUP_B = ["write-a", "read-a"], ["write-b", "read-b"]


class Repository:
    def __init__(self, directory):
        self.directory = directory
        (directory / "test_suite.py").write_text(SUITE)
        (directory / ".gitignore").write_text("*.log\n__pycache__\n")
        self._run_git("init")
        self.commit_files()

    def _run_git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *arguments], cwd=self.directory, check=True)

    def commit_files(self):
        self._run_git("add", ".")
        self._run_git("commit", "--allow-empty", "--message=Test")

    def run_suite(self, *arguments, **variables):
        """Return the names of the tests that ran, and store pytest's output and exit status."""
        call_log = self.directory / "calls.log"
        call_log.write_text("")
        variables |= {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        process = subprocess.run(
            [sys.executable, "-m", "pytest", "-psupport.resume", "--resume", "-ra", *arguments],
            cwd=self.directory,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        self.output, self.exit_status = process.stdout + process.stderr, process.returncode
        return call_log.read_text().split()


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def test_killed_run_repeats_only_the_interrupted_group(repository):
    assert repository.run_suite(KILL="read-b") == ["plain", *GROUP_A, *GROUP_B]
    assert repository.run_suite() == GROUP_B
    assert repository.exit_status == 0
    assert " 5 passed, 2 skipped in " in repository.output
    assert "3 of the passed tests ran in an earlier run" in repository.output
    assert "in an earlier run\n" not in repository.output


@pytest.mark.full
@pytest.mark.parametrize(
    ("failure", "expected_calls"),
    [
        ("plain", ["plain"]),
        ("read-a", GROUP_A),
        ("teardown-a", GROUP_A + GROUP_B),
        ("teardown-b", GROUP_B),
    ],
)
def test_failure_is_repeated(repository, failure, expected_calls):
    repository.run_suite(FAIL=failure)
    assert repository.exit_status == 1
    assert repository.run_suite() == expected_calls


@pytest.mark.full
def test_results_are_shared_with_xdist_workers(repository):
    arguments = ["-pxdist.plugin", "--numprocesses=1", "--dist=loadfile"]
    repository.run_suite(*arguments, FAIL="plain")
    assert repository.run_suite(*arguments) == ["plain"]
    assert " 5 passed, 2 skipped in " in repository.output
    assert "4 of the passed tests ran in an earlier run" in repository.output


@pytest.mark.full
def test_results_apply_only_to_one_clean_commit_and_environment(repository):
    all_calls = repository.run_suite()
    assert repository.run_suite() == []
    assert repository.exit_status == 0
    assert repository.run_suite(EPTI_OLD_KERNEL="bzImage") == all_calls
    (repository.directory / "new.py").touch()
    assert repository.run_suite() == all_calls
    repository.commit_files()
    assert repository.run_suite() == all_calls
