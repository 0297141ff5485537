"""The log directory of a run, under build/runs."""

import tempfile
import time
from pathlib import Path

from .paths import BUILD_DIR
from .process import get_last_lines

RUNS_DIR = BUILD_DIR / "runs"


def summarize_logs(run_directory: Path, *log_names: str) -> str:
    """Return the last lines of each file of `log_names` in `run_directory`.

    Missing and empty files are omitted.
    """
    summary = ""
    for log_name in log_names:
        log_path = run_directory / log_name
        if log_path.exists() and (
            last_lines := get_last_lines(log_path.read_text(errors="replace"))
        ):
            summary += f"--- {log_name}\n{last_lines}\n"
    return f"{summary}The logs are in {run_directory}"


def create_run_directory() -> Path:
    RUNS_DIR.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%m%d-%H%M%S-"), dir=RUNS_DIR))
