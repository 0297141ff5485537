"""Run Debian's Prometheus and promtool on this machine, with the files in monitoring/."""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from .builders import debian, extras
from .errors import LabError, LabTimeoutError
from .paths import PROJECT_DIR
from .polling import wait_until
from .process import Command, get_last_lines

MONITORING_DIR = PROJECT_DIR / "monitoring"
TIMEOUT_SECONDS = 300.0
POLL_INTERVAL_SECONDS = 0.3

# Ignore the environment's proxy, which cannot reach this machine's loopback interface.
open_url = build_opener(ProxyHandler({})).open


def wrap_program(program_name: str, *arguments: str | Path) -> Command:
    """Return the command that runs `program_name` ("prometheus" or "promtool") with `arguments`."""
    return debian.wrap_command(
        extras.extract_packages("prometheus", "promtool") / "usr/bin" / program_name, *arguments
    )


class Prometheus:
    def __init__(self, address: str) -> None:
        self.url = f"http://{address}"

    def query(self, expression: str) -> list[dict[str, Any]]:
        """Return the labels of each series of `expression`, with its sample under "value"."""
        query_string = urlencode({"query": expression})
        with open_url(
            f"{self.url}/api/v1/query?{query_string}", timeout=TIMEOUT_SECONDS
        ) as response:
            results = json.load(response)["data"]["result"]
        return [{**series["metric"], "value": float(series["value"][1])} for series in results]

    def wait_for(self, expression: str, timeout: float = TIMEOUT_SECONDS) -> list[dict[str, Any]]:
        """Repeat the query `expression` until its result is not empty, and return the result."""
        try:
            return wait_until(
                lambda: self.query(expression), expression, timeout, POLL_INTERVAL_SECONDS
            )
        except LabTimeoutError as error:
            raise LabTimeoutError(f"{error}; the series `up` is {self.query('up')}") from None


def _wait_for_address(process: subprocess.Popen[bytes], log_path: Path) -> str:
    """Wait until Prometheus is ready, and return the address that it has logged."""

    def find_address() -> re.Match[str] | None:
        if process.poll() is not None:
            raise LabError(f"exit status {process.returncode}")
        log_text = log_path.read_text()
        return re.search(r'on" address=(\S+)', log_text) if "ready to receive" in log_text else None

    try:
        return wait_until(find_address, "its address", TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS)[1]
    except LabError as error:
        last_lines = get_last_lines(log_path.read_text())
        raise LabError(f"Prometheus did not start ({error}):\n{last_lines}") from None


@contextmanager
def run_prometheus(*targets: str, interval_seconds: int = 10) -> Iterator[Prometheus]:
    """Run Prometheus, which scrapes `targets` (HOST:PORT).

    Prometheus scrapes and evaluates rules every `interval_seconds`.
    """
    config_text = (
        (MONITORING_DIR / "prometheus.yml")
        .read_text()
        .replace("alerts.yml", str(MONITORING_DIR / "alerts.yml"))
        .replace("30s", f"{interval_seconds}s")
        .replace('["127.0.0.1:9784"]', json.dumps(targets))
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory:
        config_path, log_path = (
            Path(temporary_directory, "prometheus.yml"),
            Path(temporary_directory, "log"),
        )
        interval_settings = f"  evaluation_interval: {interval_seconds}s\n"
        interval_settings += f"  scrape_timeout: {interval_seconds}s\n"
        config_path.write_text(f"{config_text}global:\n{interval_settings}")
        command = wrap_program(
            "prometheus",
            f"--config.file={config_path}",
            f"--storage.tsdb.path={temporary_directory}/data",
            "--web.listen-address=127.0.0.1:0",
        )
        with log_path.open("wb") as log_file, subprocess.Popen(command, stderr=log_file) as process:
            try:
                yield Prometheus(_wait_for_address(process, log_path))
            finally:
                process.kill()
