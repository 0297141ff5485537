"""Guest kernels: one of Debian's, selected by name, or a kernel image file."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from ..cache import ensure_cache_entry
from ..errors import LabError
from ..process import run_command
from . import debian

# The Debian release and package for each kernel name.
DEBIAN_KERNELS = {
    "5.10": ("bullseye", "linux-image-cloud-amd64"),
    "6.1": ("bookworm", "linux-image-cloud-amd64"),
    "6.12": ("trixie", "linux-image-cloud-amd64"),
    "5.10-generic": ("bullseye", "linux-image-amd64"),
    "6.1-generic": ("bookworm", "linux-image-amd64"),
    "6.12-generic": ("trixie", "linux-image-amd64"),
}


@dataclass(frozen=True)
class Kernel:
    image: Path
    modules: Path | None = None


def find_kernel(name_or_path: str | Path) -> Kernel:
    """Return the kernel for `name_or_path`, a key of DEBIAN_KERNELS or the path of an image."""
    if name_or_path in DEBIAN_KERNELS:
        kernel_directory = download_kernel(*DEBIAN_KERNELS[str(name_or_path)])

        (modules_directory,) = (kernel_directory / "lib/modules").iterdir()
        return Kernel(debian.get_kernel_image(kernel_directory), modules_directory)
    if not Path(name_or_path).is_file():
        raise LabError(
            f"the kernel '{name_or_path}' is neither a file nor {', '.join(DEBIAN_KERNELS)}"
        )
    return Kernel(Path(name_or_path).resolve())


def download_kernel(suite: str, package: str) -> Path:
    """Return a directory with boot/ and lib/modules/ of `package` in the release `suite`."""

    def extract_kernel(output_directory: Path) -> None:
        package_root = output_directory / "tree"
        package_root.mkdir()
        # Prefer the point release: it stays available after the security archive is removed.
        options = [
            "--variant=extract",
            f"--include={package}",
            f"--aptopt=APT::Default-Release {suite}",
        ]
        debian.bootstrap_root(f"fetching {package} of Debian {suite}", suite, options, package_root)
        release = debian.get_kernel_release(package_root)
        modules_directory = next(package_root.glob(f"**/lib/modules/{release}"))
        (output_directory / "lib/modules").mkdir(parents=True)
        modules_directory.rename(output_directory / "lib/modules" / release)
        (package_root / "boot").rename(output_directory / "boot")
        shutil.rmtree(package_root)
        run_command(debian.wrap_command("depmod", "--basedir", output_directory, release))

    return ensure_cache_entry(f"kernel-{suite}", [package], extract_kernel)
