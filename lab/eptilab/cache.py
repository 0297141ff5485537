"""The build cache, which concurrent runs share. An entry's key is a hash of its inputs."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .paths import CACHE_DIR


def compute_digest(inputs: Iterable[str | Path]) -> str:
    """Return a hash of `inputs`. A string is hashed by value, and a Path by its file content."""
    combined_hash = hashlib.sha256()
    for cache_input in inputs:
        data = cache_input.read_bytes() if isinstance(cache_input, Path) else cache_input.encode()
        combined_hash.update(hashlib.sha256(data).digest())
    return combined_hash.hexdigest()[:12]


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive inter-process lock for `path`, which need not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


def ensure_cache_entry(
    name: str, inputs: Iterable[str | Path], build_entry: Callable[[Path], None]
) -> Path:
    """Return the cache directory for `name` and `inputs`.

    If the directory does not exist, `build_entry` is called to fill an empty directory. Entries are
    immutable.
    """
    entry_directory = CACHE_DIR / f"{name}-{compute_digest(inputs)}"
    if entry_directory.exists():
        return entry_directory
    with lock_path(entry_directory):
        if not entry_directory.exists():
            partial_directory = entry_directory.with_name(f"{entry_directory.name}.partial")
            shutil.rmtree(partial_directory, ignore_errors=True)
            partial_directory.mkdir()
            build_entry(partial_directory)
            partial_directory.rename(entry_directory)
    return entry_directory
