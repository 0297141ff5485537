"""Debian packages that only some tests require, and that the lab's root therefore omits."""

from pathlib import Path

from . import debian


def extract_packages(*packages: str) -> Path:
    """Return a tree with the files of `packages` and their dependencies.

    Maintainer scripts do not run.
    """
    sorted_packages = sorted(packages)
    options = ["--variant=extract", f"--include={','.join(sorted_packages)}"]
    return debian.ensure_root(
        "extras", sorted_packages, f"fetching {', '.join(sorted_packages)}", options
    )
