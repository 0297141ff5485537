"""The scripts in scripts/migrate run the checkout's `epti` from any working directory."""

import os
import subprocess
import sys

import pytest
from eptilab.paths import PROJECT_DIR


@pytest.mark.parametrize(
    ("script_name", "arguments"), [("migrate-guest", ["web"]), ("drain-host", ["--to"])]
)
def test_symlinked_script_connects_to_libvirt(tmp_path, script_name, arguments):
    (tmp_path / script_name).symlink_to(PROJECT_DIR / "scripts/migrate" / script_name)
    unreachable_uri = f"test://{tmp_path}/absent.xml"
    result = subprocess.run(
        [f"./{script_name}", "-c", "test:///default", *arguments, unreachable_uri],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == 1
    assert f"epti: cannot connect to {unreachable_uri}" in result.stderr
