"""Writing a run's output directory: samples, results, report and chart."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

from ..core.errors import EptiError
from . import analysis, charts, html_report, samples
from .results import RESULTS_FILE
from .samples import Boot

REPORT_FILE = "report.html"
LMBENCH_FILE = "lmbench.txt"
CHART_FILE = "overhead.svg"


def format_lmbench_output(boots: Sequence[Boot]) -> str:
    """Return lmbench's raw output, which its licence requires with any published result."""
    lines = []
    for boot in boots:
        for calibration in dict.fromkeys(
            sample.calibration for sample in boot.samples if sample.raw
        ):
            lines.append(f"# {boot.config}, {calibration}, {boot.cpu}, Linux {boot.kernel}")
            lines += [
                sample.raw
                for sample in boot.samples
                if sample.raw and sample.calibration == calibration
            ]
    return "".join(f"{line}\n" for line in lines)


def create_directory(output_directory: Path) -> None:
    """Create `output_directory`, and raise EptiError if it is not writable."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=output_directory).close()
    except OSError as error:
        raise EptiError(
            f"cannot write to the output directory {output_directory}: {error.strerror}"
        ) from error


def write_run(output_directory: Path, boots: Sequence[Boot]) -> None:
    platforms, lmbench_output = analysis.analyse_boots(boots), format_lmbench_output(boots)
    contents_by_file = {
        RESULTS_FILE: json.dumps(list(analysis.generate_results(platforms)), indent=1) + "\n",
        REPORT_FILE: html_report.render_report(platforms, lmbench_output),
        LMBENCH_FILE: lmbench_output,
        CHART_FILE: charts.serialize_svg(charts.draw_summary_chart(platforms[0])),
    }
    create_directory(output_directory)
    try:
        samples.save_boots(output_directory, boots)
        for file_name, content in contents_by_file.items():
            (output_directory / file_name).write_text(content, encoding="utf-8")
    except OSError as error:
        raise EptiError(f"cannot write {error.filename}: {error.strerror}") from error
