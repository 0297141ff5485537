"""Read a VM's audit from debugfs. Requires root on the host."""

import os
from dataclasses import dataclass

from ..core.errors import EptiError
from ..core.serialization import json_keys
from .local_host import LocalHost

DEBUGFS_DIRECTORY = "/sys/kernel/debug/kvm"


def get_qemu_pid(domain_name: str, local_host: LocalHost) -> int | None:
    pid_text = local_host.read_text(f"/run/libvirt/qemu/{domain_name}.pid") or ""
    return int(pid_text) if pid_text.isdigit() else None


@json_keys("address", "kind")
@dataclass(frozen=True)
class AuditPage:
    # The page's address as a hexadecimal number, or "all".
    address: str
    kind: str


@json_keys("repairs", "translates", "executable", "exempt")
@dataclass(frozen=True)
class Audit:
    repairs: int
    translates: tuple[AuditPage, ...]
    executable: tuple[AuditPage, ...]
    # The guest-physical address of each PML4 that KVM has cached as exempt, in hexadecimal.
    exempt: tuple[str, ...] = ()


def read_audit(domain_name: str, local_host: LocalHost) -> Audit | None:
    """Run KVM's audit of `domain_name`. Return None if its VM has no epti_audit file."""
    if not os.access(local_host.get_path(DEBUGFS_DIRECTORY), os.R_OK | os.X_OK):
        raise EptiError(
            f"cannot read {DEBUGFS_DIRECTORY}; an audit requires root and a mounted debugfs"
        )
    if (pid := get_qemu_pid(domain_name, local_host)) is None:
        raise EptiError(f"cannot find the QEMU process of {domain_name} in /run/libvirt/qemu")
    audit_path = next(local_host.get_path(DEBUGFS_DIRECTORY).glob(f"{pid}-*/epti_audit"), None)
    if audit_path is None:
        return None
    try:
        audit_rows = [line.split() for line in audit_path.read_text().splitlines()]
    except OSError as error:
        raise EptiError(
            f"cannot read {audit_path}: {error.strerror}; kernel lockdown may be enabled"
        ) from error

    def parse_pages(keyword: str) -> tuple[AuditPage, ...]:
        return tuple(AuditPage(*fields[1:3]) for fields in audit_rows if fields[0] == keyword)

    repair_count = sum(int(fields[1]) for fields in audit_rows if fields[0] == "repairs")
    exempt_addresses = tuple(fields[1] for fields in audit_rows if fields[0] == "exempt")
    return Audit(
        repair_count, parse_pages("translates"), parse_pages("executable"), exempt_addresses
    )
