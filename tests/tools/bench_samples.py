"""Synthetic samples for the tests of `epti bench`."""

from epti.bench import costs
from epti.bench.samples import Boot, Sample


def build_modelled_row(**event_counts):
    """Return (modelled time of `event_counts` in microseconds, `event_counts`)."""
    total_cycles = sum(
        costs.get_event_cycles("paper", event) * count for event, count in event_counts.items()
    )
    return total_cycles / costs.CYCLES_PER_MICROSECOND, event_counts


def build_boots(
    boot_count=3,
    relative_spread=0.0001,
    cpu="skylake",
    calibration="paper",
    suite="lmbench",
    **rows_by_config,
):
    """Return `boot_count` boots for each configuration in `rows_by_config`.

    Its values map a benchmark name of `suite` to a time, or to a result of `build_modelled_row`.
    `relative_spread` is the relative difference between the times of consecutive boots.
    """

    def build_sample(benchmark_name, row, boot_index):
        time_us, event_counts = row if isinstance(row, tuple) else (row, {})
        time_us *= 1 + relative_spread * (boot_index - (boot_count - 1) / 2)
        return Sample(
            suite,
            benchmark_name,
            calibration,
            time_us,
            counts=event_counts,
            raw=f"{benchmark_name}: {time_us}",
        )

    return [
        Boot(
            cpu,
            "6.12",
            config.replace("_", "-"),
            [build_sample(*row, boot_index) for row in rows.items()],
        )
        for config, rows in rows_by_config.items()
        for boot_index in range(boot_count)
    ]
