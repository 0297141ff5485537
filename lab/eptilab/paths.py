"""The directories of the project, its build output and the build cache."""

import os
from pathlib import Path

PROJECT_DIR = Path(__file__).resolve().parents[2]
LAB_DIR = PROJECT_DIR / "lab"
BUILD_DIR = PROJECT_DIR / "build"
CACHE_DIR = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epti"
