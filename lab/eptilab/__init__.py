"""The lab: an emulated Intel host that runs real KVM, and the builders of its software."""

import sys

from .paths import PROJECT_DIR

# Add src/ to sys.path, so that the lab can import `epti` without a virtual environment. The modules
# that it imports depend only on the standard library.
sys.path.insert(0, str(PROJECT_DIR / "src"))
