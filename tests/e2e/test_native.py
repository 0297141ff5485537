"""`lab/run --native`, with the emulated host substituted for a real Intel host."""

import re
import tarfile

import pytest
from eptilab.builders import debian, extras, kernels
from eptilab.paths import PROJECT_DIR

pytestmark = [pytest.mark.full, pytest.mark.parametrize("host", ["skylake"], indirect=True)]

JOB_EXIT_STATUS = 7
TIMEOUT_SECONDS = 600


def test_a_guest_job_runs_on_the_local_kvm(host, tmp_path):
    kernel_image = kernels.find_kernel("6.12").image
    with tarfile.open(tmp_path / "project.tar", "w") as archive:
        for directory in ("lab", "kvm", "src"):
            archive.add(PROJECT_DIR / directory, f"project/{directory}")
    for file in (
        tmp_path / "project.tar",
        kernel_image,
        extras.extract_packages("bubblewrap") / "usr/bin/bwrap",
    ):
        host.put(file)

    # The emulated host's root is the Debian root that the lab would otherwise install.
    host.run(
        f"tar -xf project.tar && mkdir -p cache/epti && ln -s / cache/epti/{debian.get_root().name}"
    )
    job_result = host.run(
        f"XDG_CACHE_HOME=$PWD/cache project/lab/run guest --native --timeout 100000 --stats"
        f" -k {kernel_image.name} 'uname -r; exit {JOB_EXIT_STATUS}'",
        TIMEOUT_SECONDS,
        check=False,
    )

    output = job_result.stdout + job_result.stderr
    assert job_result.status == JOB_EXIT_STATUS, output
    assert kernel_image.name.removeprefix("vmlinuz-") in job_result.stdout.splitlines()
    assert re.search(r"^epti_state +1$", output, re.MULTILINE), output
