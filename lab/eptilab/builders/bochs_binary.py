"""Build Bochs from Debian's source package, with lab/bochs/patches."""

import os
from pathlib import Path

from ..cache import ensure_cache_entry
from ..errors import LabError
from ..paths import LAB_DIR
from ..process import run_step
from . import debian

OVERRIDE_VARIABLE = "EPTI_BOCHS"

# Intel's Skylake cores do not cache the decoded form of a branch that crosses a 32-byte boundary.
BUILD_SCRIPT = """
cd "$1"; shift
dpkg-source --no-check -x /usr/src/bochs_*.dsc source
cd source
for patch; do patch -p1 --fuzz=0 -i "$patch"; done
export CXXFLAGS='-O2 -fno-pie -no-pie -fno-strict-aliasing -falign-functions=32 \
-Wa,-mbranches-within-32B-boundaries'
./configure --with-nogui --disable-docbook --disable-readline \
    --enable-x86-64 --enable-smp --enable-cpu-level=6 --enable-vmx=2 \
    --enable-long-phy-address --enable-avx --enable-evex --enable-pci --enable-e1000 \
    --enable-x86-debugger --enable-repeat-speedups --enable-fast-function-calls \
    --enable-handlers-chaining --disable-large-ramfile
make -j"$(nproc)" bochs
mv bochs ..
cd ..
rm -rf source bochs_*
"""


def build_bochs() -> Path:
    """Return the Bochs binary: the path in EPTI_BOCHS if that is set, or else the cached build."""
    if override_path := os.environ.get(OVERRIDE_VARIABLE):
        if not os.access(override_path, os.X_OK):
            raise LabError(f"{OVERRIDE_VARIABLE}={override_path} is not an executable file")
        return Path(override_path).resolve()

    patches = sorted((LAB_DIR / "bochs/patches").glob("*.patch"))
    (source_package,) = (debian.get_root() / "usr/src").glob("bochs_*.dsc")

    def compile_bochs(output_directory: Path) -> None:
        run_step(
            "building Bochs",
            debian.wrap_command("sh", "-ec", BUILD_SCRIPT, "-", output_directory, *patches),
        )

    return (
        ensure_cache_entry("bochs", [BUILD_SCRIPT, source_package, *patches], compile_bochs)
        / "bochs"
    )
