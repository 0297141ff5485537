"""Run promtool's unit tests on the project's alert rules."""

import json
import tempfile

from eptilab.process import run_command
from eptilab.prometheus import MONITORING_DIR, wrap_program

RULES_PATH = MONITORING_DIR / "alerts.yml"


def run_rule_test(series, interval="1m", **checks):
    """Evaluate the rules on `series` every `interval`. Raise LabError if one of `checks` fails."""
    test_group = {"interval": interval, "input_series": series, **checks}
    with tempfile.NamedTemporaryFile("w", dir="/tmp") as test_file:
        json.dump(
            {
                "rule_files": [str(RULES_PATH)],
                "evaluation_interval": interval,
                "tests": [test_group],
            },
            test_file,
        )
        test_file.flush()
        return "SUCCESS" in run_command(wrap_program("promtool", "test", "rules", test_file.name))
