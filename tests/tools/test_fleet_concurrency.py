"""Test the worker processes of `status`, and the limits on concurrent polls and calls."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

from fake_host import build_domain_xml
from manual_pages import PROJECT_DIR

from epti.status.collector import map_concurrently
from epti.virt import workers
from epti.web.dashboard import poll_limiter

HOST_COUNT = 2 * workers.MIN_HOSTS_PER_PROCESS
# pytest has threads, so only a new interpreter forks workers.
SCRIPT_PREFIX = "import json, os, sys; os.process_cpu_count = lambda: 2\n"


def run_script(script, *arguments):
    """Run the Python `script` as on two CPUs, and return its JSON output."""
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT_PREFIX + script, *arguments],
        env={**os.environ, "PYTHONPATH": str(PROJECT_DIR / "src")},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def test_status_from_worker_processes_equals_that_from_threads(epti, tmp_path):
    uris = ["test:///missing.xml"]
    for index in range(HOST_COUNT - 1):
        xml = build_domain_xml(name=f"guest-{index}", uuid=uuid4(), domain_type="test")
        (tmp_path / f"{index}.xml").write_text(f"<node>{xml}</node>")
        uris.append(f"test://{tmp_path}/{index}.xml")
    (tmp_path / "hosts").write_text("\n".join(uris))
    arguments = ["status", "--json", "--timeout=200", f"--hosts={tmp_path}/hosts"]
    document = run_script("from epti.cli import main; main()", *arguments)
    assert [len(host["domains"]) for host in document["hosts"]] == [0] + [1] * (HOST_COUNT - 1)
    assert document == json.loads(epti(*arguments).out)


def test_dead_worker_makes_only_its_hosts_unknown():
    script = f"""
from epti.virt.workers import visit_hosts_in_processes
visit_host = lambda uri: os._exit(1) if uri == "0" else os.getpid()
results = visit_hosts_in_processes(visit_host, list(map(str, range({HOST_COUNT}))), 200)
print(json.dumps([result.error or result.value != os.getpid() for result in results]))
"""
    assert run_script(script) == ["the worker process for this host died", True] * (HOST_COUNT // 2)


def test_further_threads_start_only_for_slow_calls():
    thread_ids = map_concurrently(lambda _: threading.get_ident(), range(20), 4, 300, 200)
    assert len(set(thread_ids)) == 1
    # The first call returns only after another thread has made the second.
    barrier = threading.Barrier(2, timeout=200)
    assert set(map_concurrently(lambda _: barrier.wait(), range(2), 4, 300, 0.01)) == {0, 1}


def test_poll_waits_until_a_running_poll_ends(monkeypatch):
    monkeypatch.setattr(poll_limiter, "MAX_CONCURRENT_POLLS", 1)
    monkeypatch.setattr(poll_limiter, "MAX_COUNTED_SECONDS", 300)
    limiter, is_admitted = poll_limiter.PollLimiter(), threading.Event()

    def run_poll():
        with limiter.admit_poll():
            is_admitted.set()

    with limiter.admit_poll():
        threading.Thread(target=run_poll, daemon=True).start()
        assert not is_admitted.wait(0.1)
    assert is_admitted.wait(200)


def test_polls_that_hang_do_not_block_the_others():
    limiter, host_count = poll_limiter.PollLimiter(), poll_limiter.MAX_CONCURRENT_POLLS + 1
    barrier = threading.Barrier(host_count, timeout=200)

    def run_poll(_):
        with limiter.admit_poll():
            return barrier.wait()

    with ThreadPoolExecutor(host_count) as executor:
        assert sorted(executor.map(run_poll, range(host_count))) == list(range(host_count))
