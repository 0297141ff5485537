"""Two emulated hosts with libvirt: `stock` has Debian's KVM and QEMU, and `epti` has EPTI's."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from eptilab import network, qemu
from eptilab.builders import debug_kernel, qemu_binary
from eptilab.host import HostConfig, emulated_host
from eptilab.libvirt_host import TIMEOUT_SECONDS, running_libvirt

from support.busy_guest import BUSY_GUEST_CONFIG
from support.programs import GUEST_PROGRAMS_DIRECTORY

# init_on_free=1 zeroes free pages, and QEMU sends no data for a zero page.
SMALL_GUEST_CONFIG = replace(
    BUSY_GUEST_CONFIG,
    memory_mib=128,
    append="pti=off init_on_free=1",
    files=[*BUSY_GUEST_CONFIG.files, GUEST_PROGRAMS_DIRECTORY / "return_checker.c"],
)
# The emulator skips idle time, so an idle host's clock runs many times faster than a loaded host's,
# and the default timeouts would expire.
LONG_TIMEOUT_OPTIONS = "--timeout 0 --wait 600"
TX_BYTES_PATH = "/sys/class/net/wire/statistics/tx_bytes"


@contextmanager
def start_two_hosts(stock_model="skylake", prepare_epti_host=lambda _host: None):
    if debug_kernel.is_enabled():
        pytest.skip("the debug kernel has neither stock KVM nor TCP")
    qemu_binary.build_qemu()
    # An emulator's CPU usage is the same when its host is idle, so start both emulators
    # concurrently. Each emulator is killed when the thread that started it exits.
    with ThreadPoolExecutor(2) as executor, ExitStack() as stack:

        def enter_contexts(*contexts):
            return list(executor.map(stack.enter_context, contexts))

        with pytest.MonkeyPatch.context() as monkeypatch:
            # The emulator aborts if a protected guest's kernel translates in user mode.
            monkeypatch.setenv("BOCHS_WATCH", "1")
            stock_host, epti_host = enter_contexts(
                emulated_host(HostConfig(stock_model, kvm="stock")), emulated_host()
            )
        qemu.install(epti_host)
        prepare_epti_host(epti_host)
        link = stack.enter_context(network.joined({"old": stock_host, "new": epti_host}))
        stock_host, epti_host = enter_contexts(
            running_libvirt(stock_host, "old"), running_libvirt(epti_host, "new")
        )
        yield SimpleNamespace(stock=stock_host, epti=epti_host, link=link)


def parse_json_result(result, expected_status):
    """Assert that `result` has `expected_status`, and return its parsed JSON output."""
    assert result.status == expected_status, result.stdout + result.stderr
    return json.loads(result.stdout)


def list_domains(libvirt, filter_options="--all"):
    return sorted(libvirt.virsh(f"list --name {filter_options}").stdout.split())


def remove_domains(libvirt):
    if commands := [
        f"destroy {domain_name}; undefine {domain_name}" for domain_name in list_domains(libvirt)
    ]:
        libvirt.virsh(f"'{'; '.join(commands)}'", check=False)


@contextmanager
def start_slow_precopy(libvirt, arguments):
    """Start `epti` with `arguments` at 1 MiB/s, and yield its process after 3 MiB are sent.

    The process has a method `send_signal`, which takes a signal name.
    """
    initial_tx_bytes = int(libvirt.host.run(f"cat {TX_BYTES_PATH}").stdout)
    process = libvirt.host.start(
        f"echo $$; exec epti {arguments} {LONG_TIMEOUT_OPTIONS} --bandwidth 1 --json"
    )
    pid = process.read_line()
    process.send_signal = lambda signal_name: libvirt.host.run(f"kill -{signal_name} {pid}")
    try:
        libvirt.host.run(
            f"while [ $(cat {TX_BYTES_PATH}) -lt {initial_tx_bytes + (3 << 20)} ]; do"
            f" kill -0 {pid} || exit; sleep 0.5; done",
            TIMEOUT_SECONDS,
            check=False,
        )
        assert process.status is None, process.build_error()
        yield process
    finally:
        process.kill()


def wait_for_domain_exit(libvirt, domain_name):
    libvirt.host.run(
        f"while [ -e /run/libvirt/qemu/{domain_name}.xml ]; do sleep 0.5; done", TIMEOUT_SECONDS
    )
