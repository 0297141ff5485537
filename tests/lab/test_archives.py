"""The steps that pass a tar archive from one process to another."""

import os
import subprocess
import tarfile

import pytest
from eptilab.builders import debian
from eptilab.errors import LabError
from eptilab.paths import PROJECT_DIR

# This size exceeds a pipe's capacity, so the writer receives SIGPIPE unless the reader consumes all
# of the padding.
PADDING_BYTES = 4 << 20


@pytest.fixture
def archive_path(tmp_path):
    (tmp_path / "member").write_text("content")
    tar_path = tmp_path / "archive.tar"
    with tarfile.open(tar_path, "w") as tar:
        tar.add(tmp_path / "member", "./member")
    return tar_path


@pytest.fixture
def output_directory(tmp_path):
    directory_path = tmp_path / "output"
    directory_path.mkdir()
    return directory_path


def test_extraction_reads_the_padding_after_the_end_of_archive_marker(
    archive_path, output_directory
):
    os.truncate(archive_path, archive_path.stat().st_size + PADDING_BYTES)
    debian.extract_output("extracting", ["cat", archive_path], output_directory)
    assert (output_directory / "member").read_text() == "content"


def test_extraction_fails_if_the_writer_fails_after_a_complete_archive(
    archive_path, output_directory
):
    with pytest.raises(LabError, match="missing-file"):
        debian.extract_output("extracting", ["cat", archive_path, "missing-file"], output_directory)


def test_extraction_fails_on_a_truncated_archive(archive_path, output_directory):
    with tarfile.open(archive_path) as tar:
        data_offset = tar.getmember("./member").offset_data
    os.truncate(archive_path, data_offset + 1)
    with pytest.raises(LabError, match="Unexpected EOF"):
        debian.extract_output("extracting", ["cat", archive_path], output_directory)


def test_the_dkms_build_stops_at_a_missing_source_file(tmp_path, output_directory):
    result = subprocess.run(
        [PROJECT_DIR / "host/dkms/build", "patch", tmp_path, output_directory],
        env={**os.environ, "LC_ALL": "C"},
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert result.returncode != 0
    assert "arch/x86/kvm: Cannot stat" in result.stderr
    assert all(line.startswith("tar: ") for line in result.stderr.splitlines())
