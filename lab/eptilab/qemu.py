"""Select Debian's QEMU or EPTI's in a host."""

from .builders.qemu_binary import PROGRAM, build_qemu
from .errors import LabError
from .host import Host

INSTALLED_PATH = f"/usr/bin/{PROGRAM}"
VARIANTS = ("stock", "epti")


def get_program(host: Host, variant: str) -> str:
    """Return the path in `host` of the QEMU `variant`: EPTI's ("epti") or /usr/bin's ("stock")."""
    if variant not in VARIANTS:
        raise LabError(f"qemu '{variant}' is not one of {', '.join(VARIANTS)}")
    return f"./{host.put_once(build_qemu())}" if variant == "epti" else PROGRAM


def install(host: Host) -> None:
    """Bind-mount EPTI's QEMU over Debian's, in an emulated host."""
    program_path = get_program(host, "epti")
    host.run(f"mountpoint -q {INSTALLED_PATH} || mount --bind {program_path} {INSTALLED_PATH}")


def uninstall(host: Host) -> None:
    """Restore Debian's QEMU after `install`."""
    host.run(f"! mountpoint -q {INSTALLED_PATH} || umount --lazy {INSTALLED_PATH}")
