"""Install `epti bench` and its guest image in a host."""

from .builders.bench_image import build_image
from .epti_package import install_epti_package
from .host import Host

# The paths in RESULTS_DIR and BENCH_COMMAND are relative to a host's job directory. BENCH_COMMAND
# can run after `install_image`.
RESULTS_DIR = "run"
BENCH_COMMAND = f"python3 -m epti bench --image image --output {RESULTS_DIR}"


def install_image(host: Host, kernel_name: str) -> None:
    """Copy the image for `kernel_name` and src/epti to the job directory of `host`."""
    host.run("mkdir -p image")
    for image_file in build_image(kernel_name).iterdir():
        host.put(image_file, f"image/{image_file.name}")
    install_epti_package(host, "epti")
