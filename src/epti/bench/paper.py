"""The measurements of Hua et al. (USENIX ATC 2018), on a Core i7-7700 with a Linux 4.9 guest."""

# lmbench times in microseconds, by EPTI's row name. "epti" is the paper's fastest mode.
_CONFIGS = ("none", "kpti", "epti-cr3", "epti-cr3-target", "epti")
LMBENCH = {
    row: {config: time for config, time in zip(_CONFIGS, times, strict=True) if time}
    for row, times in {
        "null-call": (0.04, 0.16, 0.12, 0.12, 0.12),
        # The paper's "null I/O" is the mean of a read and a write.
        "null-read": (0.07, 0.20, 0.17, 0.17, 0.16),
        "open-close": (0.70, 0.93, 0.84, 0.84, 0.83),
        "signal-handler": (0.68, 0.81, 0.76, 0.76, 0.76),
        "exec": (212, 243, 242, 234, 221),
        "switch-16p-64k": (6.07, None, 7.66, 7.66, 6.39),
    }.items()
}

# The overheads of the paper's workloads, by the most similar row of the suite "apps".
APPLICATIONS = {
    "redis-get": {"epti": 0.06, "kpti": 0.12},
    "redis-set": {"epti": 0.06, "kpti": 0.12},
    "postgresql-read": {"epti": 0.04, "kpti": 0.12},
    "postgresql-write": {"epti": 0.04, "kpti": 0.12},
    "fs_mark": {"epti": 0.011, "kpti": 0.065},
}
