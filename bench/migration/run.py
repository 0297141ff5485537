"""Time live migrations with and without EPTI, in the lab. docs/figures.md describes the method."""

import argparse
import itertools
import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from eptilab import bochs, migration
from eptilab.arguments import parse_positive_int
from eptilab.errors import LabError
from eptilab.guest import Guest, GuestConfig, booted_guest
from eptilab.host import EmulatedHost, Host, HostConfig, emulated_host
from eptilab.paths import BUILD_DIR
from eptilab.process import print_progress

WRITER_SOURCE = Path(__file__).with_name("writer.c")
OUTPUT_PATH = BUILD_DIR / "bench/migration.json"
TRACING_DIR = "/sys/kernel/tracing"
MIB = 1 << 20
PAGE_SIZE = 4096
LINK_BYTES_PER_SECOND = 32 * MIB
MIGRATION_TIMEOUT_SECONDS = 120

# For each KVM variant, the policies of successive migration destinations. Debian's modules have
# no policy parameter, which None represents.
POLICY_SEQUENCES: dict[str, Sequence[str | None]] = {
    "stock": [None],
    "epti": ["off", "auto", "auto"],
}
POLICY_LABELS = {None: "stock", "off": "off", "auto": "epti"}


@dataclass(frozen=True)
class Scenario:
    name: str
    memory_mib: int
    used_mib: int
    pages_per_second: int = 0
    bytes_per_second: int = 1 << 40
    downtime_limit_ms: int = 5


SCENARIOS = (
    Scenario("small", 128, 32),
    Scenario("large", 1280, 320),
    Scenario(
        "writes-50%", 128, 32, LINK_BYTES_PER_SECOND // PAGE_SIZE // 2, LINK_BYTES_PER_SECOND, 50
    ),
    Scenario(
        "writes-80%",
        128,
        32,
        LINK_BYTES_PER_SECOND // PAGE_SIZE * 4 // 5,
        LINK_BYTES_PER_SECOND,
        50,
    ),
)


def get_vcpu_tid(guest: Guest) -> int:
    return int(guest.qmp.execute("query-cpus-fast")[0]["thread-id"])


def read_cpu_ms(host: Host, tid: int) -> float:
    return int(host.run(f"cat /proc/{tid}/schedstat").stdout.split()[0]) / 1e6


def start_trace(host: Host, target_tid: int) -> None:
    host.run(
        f"cd {TRACING_DIR} && echo 0 > options/overwrite && echo > trace"
        f" && echo 'common_pid == {target_tid}' > events/kvm/kvm_entry/filter"
        " && echo kvm_fpu kvm_entry > set_event"
        " && { [ ! -e events/kvm_epti ] || echo kvm_epti_state >> set_event; }"
    )


def read_trace(host: Host, source_tid: int, target_tid: int) -> dict[str, float]:
    """Stop tracing, and return the downtime and the other intervals, in milliseconds.

    The kvm_fpu event marks the start ("load") and the end ("unload") of each KVM_RUN.
    """
    host.run(
        f"echo > {TRACING_DIR}/set_event;"
        f" awk '!/kvm_entry/ || !seen++' {TRACING_DIR}/trace > trace.txt"
    )
    trace = host.read("trace.txt").decode()

    def find_event_times(tid: int, event: str) -> list[float]:
        return [
            1000 * float(timestamp)
            for timestamp in re.findall(rf"-{tid} .* ([\d.]+): {event}", trace)
        ]

    first_entry_ms = find_event_times(target_tid, "kvm_entry")[0]
    metrics = {
        "downtime": first_entry_ms - find_event_times(source_tid, "kvm_fpu: unload")[-1],
        "first entry": first_entry_ms - find_event_times(target_tid, "kvm_fpu: load")[0],
    }
    if fast_path_times := find_event_times(target_tid, "kvm_epti_state: state 1 "):
        metrics["to fast path"] = fast_path_times[0] - first_entry_ms
    return metrics


def measure_migration(
    source_guest: Guest, target_guest: Guest, scenario: Scenario
) -> dict[str, float]:
    """Migrate `source_guest` to `target_guest` under `scenario`, and return the metrics."""
    host, source_tid, target_tid = (
        source_guest.host,
        get_vcpu_tid(source_guest),
        get_vcpu_tid(target_guest),
    )
    if not scenario.pages_per_second:
        # The host has one CPU, so a spinning vCPU would halve the migration's throughput.
        host.run(f"renice 19 {source_tid}")
    limits = {
        "max-bandwidth": scenario.bytes_per_second,
        "downtime-limit": scenario.downtime_limit_ms,
    }
    source_guest.qmp.execute("migrate-set-parameters", limits)
    uri = migration.listen_for_migration(target_guest)
    start_trace(host, target_tid)
    initial_cpu_ms = read_cpu_ms(host, source_tid)

    source_guest.qmp.execute("migrate", {"uri": uri})
    # Wait for events, because polling would use CPU time that the migration needs.
    source_guest.qmp.wait_for_event("STOP")
    target_guest.qmp.wait_for_event("RESUME")
    migration.wait_for_status(source_guest, "completed", MIGRATION_TIMEOUT_SECONDS)
    target_guest.run("sleep 0.2")

    migration_info = migration.query_migration(source_guest)
    metrics = read_trace(host, source_tid, target_tid)
    metrics["total"] = migration_info["total-time"]
    if scenario.pages_per_second:
        # "first entry" would include the time that the idle vCPU waits for a timer.
        del metrics["first entry"]
        metrics["passes"] = migration_info["ram"]["dirty-sync-count"]
        metrics["vCPU time"] = read_cpu_ms(host, source_tid) - initial_cpu_ms
    return metrics


def run_policy_sequence(
    host: EmulatedHost, kvm_variant: str, scenario: Scenario, run_count: int
) -> Iterator[tuple[str, dict[str, float]]]:
    """Migrate a guest `run_count` times through the policies of `kvm_variant`.

    Yield the label and the metrics of each migration.
    """
    policies = [*list(POLICY_SEQUENCES[kvm_variant]) * run_count, POLICY_SEQUENCES[kvm_variant][0]]
    config = GuestConfig(memory_mib=scenario.memory_mib, files=[WRITER_SOURCE])
    host.load_kvm(kvm_variant, [f"epti={policies[0]}"] if policies[0] else [])
    with ExitStack() as stack:
        source_guest = stack.enter_context(booted_guest(host, config))
        source_guest.run(f"writer {scenario.used_mib} {scenario.pages_per_second}")
        for source_policy, target_policy in itertools.pairwise(policies):
            if target_policy:
                host.set_parameters(epti=target_policy)
            target_guest = stack.enter_context(migration.start_incoming_guest(host, config))
            label = f"{POLICY_LABELS[source_policy]} to {POLICY_LABELS[target_policy]}"
            yield label, measure_migration(source_guest, target_guest, scenario)
            source_guest.stop()
            source_guest = target_guest


def print_table(samples: dict[tuple[str, str], list[dict[str, float]]]) -> None:
    columns = ("total", "downtime", "first entry", "to fast path", "passes", "vCPU time")
    print("Modelled milliseconds: the median, and half the range.")
    print(f"{'':28}" + "".join(f"{column:>18}" for column in columns))
    for (scenario, transition), runs in samples.items():
        cells = []
        for column in columns:
            values = [run[column] for run in runs if column in run]
            half_range = (max(values) - min(values)) / 2 if values else 0
            cells.append(f"{statistics.median(values):.2f} ±{half_range:.2f}" if values else "")
        print(f"{scenario:12}{transition:16}" + "".join(f"{cell:>18}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", choices=bochs.MODELS, default=HostConfig.model)
    parser.add_argument(
        "--runs", type=parse_positive_int, default=5, help="runs of each migration (%(default)s)"
    )
    parser.add_argument(
        "--only", choices=[scenario.name for scenario in SCENARIOS], action="append"
    )
    args = parser.parse_args()

    samples: dict[tuple[str, str], list[dict[str, float]]] = defaultdict(list)
    with emulated_host(HostConfig(args.cpu, kvm="none")) as host:
        for scenario, kvm_variant in itertools.product(SCENARIOS, POLICY_SEQUENCES):
            if args.only and scenario.name not in args.only:
                continue
            print_progress(f"{scenario.name}, on {kvm_variant} modules")
            for transition, metrics in run_policy_sequence(host, kvm_variant, scenario, args.runs):
                print_progress(f"{transition}: {metrics['downtime']:.2f} ms of downtime")
                samples[scenario.name, transition].append(metrics)

    print_table(samples)
    OUTPUT_PATH.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"scenario": key[0], "route": key[1], "runs": runs} for key, runs in samples.items()]
    OUTPUT_PATH.write_text(json.dumps({"modelled": True, "cpu": args.cpu, "rows": rows}, indent=1))
    print_progress(f"the results of all runs are in {OUTPUT_PATH}")


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"lab: {error}")
