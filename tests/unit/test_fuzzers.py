"""Run each libFuzzer target: for a fixed number of inputs, or for EPTI_FUZZ_SECONDS."""

import os
import re

import native
import pytest
from eptilab.paths import BUILD_DIR

FUZZ_SECONDS = int(os.environ.get("EPTI_FUZZ_SECONDS", "0"))
MIN_RUN_COUNTS = {"walk": 3000, "gates": 10000, "scan": 10000, "stubs": 10000}
ARTIFACT_DIRECTORY = BUILD_DIR / "fuzz"


def write_scanner_seeds(corpus, temporary_directory):
    """Write the scanner's seed inputs to `corpus`, and return its extra libFuzzer options."""
    default_layout = bytes(4)
    for tail in native.TAIL_SOURCES:
        (corpus / tail.stem).write_bytes(
            default_layout + native.extract_machine_code(tail, temporary_directory)
        )
    return [f"-dict={native.TEST_DIRECTORY}/tails/instructions.dict"]


@pytest.mark.parametrize("target", MIN_RUN_COUNTS)
def test_fuzzer_finds_no_failure(target, tmp_path):
    program = native.build_program(native.TEST_DIRECTORY / f"fuzz_{target}.c", fuzzer=True)
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    options = write_scanner_seeds(corpus, tmp_path) if target == "scan" else []
    ARTIFACT_DIRECTORY.mkdir(parents=True, exist_ok=True)

    if FUZZ_SECONDS:
        limit_options = [f"-max_total_time={FUZZ_SECONDS}", "-entropic_scale_per_exec_time=1"]
    else:
        limit_options = [f"-runs={MIN_RUN_COUNTS[target]}", "-seed=1"]
    result = native.run_program(
        program,
        *options,
        *limit_options,
        "-max_len=512",
        "-len_control=10",
        "-timeout=120",
        "-print_final_stats=1",
        f"-artifact_prefix={ARTIFACT_DIRECTORY}/{target}-",
        corpus,
        timeout_seconds=FUZZ_SECONDS + 600,
        shared_paths=[tmp_path],
    )

    output_without_progress = re.sub(r"^#\d+\t.*\n", "", result.stdout, flags=re.MULTILINE)
    assert result.returncode == 0, output_without_progress
    execution_count = int(re.search(r"number_of_executed_units: (\d+)", result.stdout)[1])
    edge_count = re.search(r"DONE +cov: (\d+)", result.stdout)[1]
    seed = re.search(r"Seed: (\d+)", result.stdout)[1]
    print(f"\n{target}: {execution_count} executions, {edge_count} edges, seed {seed}")
    assert execution_count >= MIN_RUN_COUNTS[target]
