"""A pytest plugin: with --resume, a test that passed on this commit is not run again.

Tests of one file that share a class- or module-scoped fixture may depend on the state that an
earlier test left in it. They form a group, which is either repeated in full or not at all.
"""

import hashlib
import json
import os
import subprocess
import time
from collections import defaultdict
from contextlib import suppress

import pytest

# The minimum time between two checks that the working tree still equals the commit.
TREE_CHECK_SECONDS = 1.0
RESUMED_OUTCOME = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption(
        "--resume", action="store_true", help="do not repeat tests that passed on this commit"
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "order_independent: needs no state from earlier tests, so --resume runs it alone"
    )
    if config.getoption("--resume"):
        config.pluginmanager.register(ResumePlugin(config))


def get_clean_commit(directory):
    """Return the commit of the working tree at `directory`, or None if the tree differs from it."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-unormal"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    lines = process.stdout.splitlines()
    if process.returncode or not all(line.startswith("#") for line in lines):
        return None
    return lines[0].removeprefix("# branch.oid ")


def get_group_key(item):
    """Return a key that is equal for the tests that may depend on each other's state."""
    scopes = {
        name: definitions[-1].scope
        for name, definitions in item._fixtureinfo.name2fixturedefs.items()
    }
    if item.get_closest_marker("order_independent") or not {"class", "module"} & {*scopes.values()}:
        return item.nodeid
    # Each parameter of a module-scoped fixture, such as a CPU model, has its own instance.
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.path, *(
        repr(value) for name, value in sorted(parameters.items()) if scopes.get(name) == "module"
    )


class ResumePlugin:
    """Appends each test's outcome to a log, from the process that runs the test."""

    def __init__(self, config):
        self.root_directory = config.rootpath
        self.commit = get_clean_commit(self.root_directory)
        self.last_check_time = time.monotonic()
        # These variables select kernels and test durations.
        variables = sorted(item for item in os.environ.items() if item[0].startswith("EPTI_"))
        digest = hashlib.sha256(repr(variables).encode()).hexdigest()[:12]
        self.log_path = config.cache.mkdir("resume") / f"{self.commit}-{digest}.jsonl"
        self.previous_item = None
        self.current_result = None
        self.resumed_count = 0

    def _read_results(self):
        """Return the last outcome and skip reason of each logged test, by node ID."""
        results = {}
        if self.commit and self.log_path.exists():
            for line in self.log_path.read_bytes().splitlines():
                # A killed process may have written part of a line.
                with suppress(ValueError):
                    node_id, outcome, reason = json.loads(line)
                    results[node_id] = outcome, reason
        return results

    def _write_result(self, item, outcome, reason=None):
        if self.commit and time.monotonic() - self.last_check_time >= TREE_CHECK_SECONDS:
            if get_clean_commit(self.root_directory) != self.commit:
                self.commit = None
            self.last_check_time = time.monotonic()
        if self.commit:
            with self.log_path.open("ab", buffering=0) as log_file:
                log_file.write(b"\n" + json.dumps([item.nodeid, outcome, reason]).encode())

    def pytest_collection_finish(self, session):
        results = self._read_results()
        groups = defaultdict(list)
        for item in session.items:
            groups[get_group_key(item)].append(item)
        for items in groups.values():
            outcomes = {results.get(item.nodeid, (None, None))[0] for item in items}
            if outcomes - {"skipped"} == {"passed"}:
                for item in items:
                    item.stash[RESUMED_OUTCOME], reason = results[item.nodeid]
                    item.add_marker(pytest.mark.skip(reason=reason or "in an earlier run"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if RESUMED_OUTCOME not in item.stash:
            self._write_result(item, "started")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.failed and report.when != "call":
            self._invalidate_previous_item(item)
        if RESUMED_OUTCOME in item.stash:
            report.passed_earlier = report.skipped and item.stash[RESUMED_OUTCOME] == "passed"
            return report
        if report.when == "setup":
            self.current_result = ("passed",)
        if report.failed or hasattr(report, "wasxfail"):
            self.current_result = ("failed",)
        elif report.skipped and self.current_result == ("passed",):
            self.current_result = ("skipped", report.longrepr[2].removeprefix("Skipped: "))
        if report.when == "teardown":
            self._write_result(item, *self.current_result)
            self.previous_item = item
        return report

    def _invalidate_previous_item(self, item):
        """Repeat the previous test too: pytest finalizes its shared fixtures during `item`."""
        previous_item = self.previous_item
        if previous_item and previous_item.path == item.path:
            self._write_result(previous_item, "failed")

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        return ("passed", ",", "PASSED") if getattr(report, "passed_earlier", False) else None

    def pytest_runtest_logreport(self, report):
        self.resumed_count += getattr(report, "passed_earlier", False)

    def pytest_report_header(self):
        return (
            f"resume: {self.commit or 'disabled, because the working tree is not a clean commit'}"
        )

    def pytest_terminal_summary(self, terminalreporter):
        if self.resumed_count:
            terminalreporter.write_line(
                f"{self.resumed_count} of the passed tests ran in an earlier run of this commit."
            )
