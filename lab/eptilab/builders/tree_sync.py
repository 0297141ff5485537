"""Update a build tree without changing the timestamps of unchanged files."""

import tempfile
from collections.abc import Callable
from pathlib import Path


def sync_tree(build_tree: Path, stage_files: Callable[[Path], object]) -> None:
    """Copy the new and changed staged files to `build_tree`.

    `stage_files` is called with an empty directory, and writes the staged files to it. Files that
    an earlier call copied, and that are no longer staged, are deleted.
    """
    manifest_path = build_tree / ".sources"
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory)
        stage_files(staging_directory)
        staged_paths = {
            str(path.relative_to(staging_directory))
            for path in staging_directory.rglob("*")
            if path.is_file()
        }
        for relative_path in staged_paths:
            content, destination_path = (
                (staging_directory / relative_path).read_bytes(),
                build_tree / relative_path,
            )
            if not destination_path.exists() or destination_path.read_bytes() != content:
                destination_path.parent.mkdir(parents=True, exist_ok=True)
                destination_path.write_bytes(content)
    if manifest_path.exists():
        for relative_path in set(manifest_path.read_text().splitlines()) - staged_paths:
            (build_tree / relative_path).unlink(missing_ok=True)
    manifest_path.write_text("\n".join(sorted(staged_paths)))
