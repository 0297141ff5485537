"""The policy file /run/epti/<uuid>, which QEMU reads at startup and then polls."""

import os
import re
import stat
from dataclasses import replace
from enum import IntEnum, auto
from pathlib import Path

from ..core.domain_xml import DomainConfig
from ..core.errors import EptiError
from ..core.model import ExemptionMode, MdsMode, MeltdownMode, OffloadBits, OffloadMode, Status
from ..policy.resolve import (
    EXEMPTIONS_PARAMETER,
    MDS_PARAMETER,
    MODULE_PARAMETER,
    Policy,
    ResolvedSetting,
)
from ..policy.settings import EXEMPTIONS, MDS, MELTDOWN, OFFLOAD, UUID, SmtMode, quote_value
from ..system.local_host import OFFLOAD_QEMU_MARKER, RUN_DIRECTORY, LocalHost
from . import mds, offload, passthrough

# For this content, as for a missing file, QEMU sets no policy and kvm_intel.epti applies.
EMPTY_CONTENT = b"[epti]\n"
# The lines for default values, whose presence only records which keys the domain's QEMU supports.
DEFAULT_LINES = (b"passthrough=allow", b"offload=off")
# The weakest value of each setting that QEMU accepts for a guest that relies on offload.
OFFLOAD_MINIMUM = {
    MELTDOWN.key: MeltdownMode.AUTO,
    MDS.key: MdsMode.AUTO,
    OFFLOAD.key: OffloadMode.ON,
}


class KeySet(IntEnum):
    """The keys that a QEMU accepts. Each set includes the preceding ones."""

    # For a QEMU that is not known to be EPTI's.
    MELTDOWN = auto()
    # Adds MDS, core scheduling and passthrough, as in release 0.1.0.
    PASSTHROUGH = auto()
    # Adds offload and exemptions.
    OFFLOAD = auto()


def has_write_access(local_host: LocalHost) -> bool:
    """Return whether this process can create RUN_DIRECTORY.

    It cannot under qemu:///session, which runs the same hook without root privileges.
    """
    return os.access(local_host.get_path(RUN_DIRECTORY).parent, os.W_OK)


def _get_path(uuid: str, local_host: LocalHost) -> Path:
    if not re.fullmatch(UUID, uuid):
        raise EptiError(f"domain UUID {quote_value(uuid)} is malformed")
    return local_host.get_path(RUN_DIRECTORY) / uuid


def create_directory(local_host: LocalHost) -> None:
    """Create RUN_DIRECTORY. QEMU runs as another user, and must have read access only."""
    run_directory = local_host.get_path(RUN_DIRECTORY)
    run_directory.mkdir(mode=0o755, exist_ok=True)
    file_status = run_directory.lstat()
    is_writable_by_others = file_status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if (
        not stat.S_ISDIR(file_status.st_mode)
        or file_status.st_uid != os.geteuid()
        or is_writable_by_others
    ):
        raise EptiError(f"{run_directory} must be a directory that only root can write")
    run_directory.chmod(0o755)


def _read_content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else EMPTY_CONTENT


def get_installed_key_set(emulator: str, local_host: LocalHost) -> KeySet:
    """Return the keys that a new process of the binary `emulator` accepts."""
    if local_host.is_epti_qemu(emulator, OFFLOAD_QEMU_MARKER):
        return KeySet.OFFLOAD
    return KeySet.PASSTHROUGH if local_host.is_epti_qemu(emulator) else KeySet.MELTDOWN


def get_running_key_set(uuid: str, status: Status, local_host: LocalHost) -> KeySet:
    """Return the keys that the running QEMU of `uuid` accepts, from `status` or else its file.

    The binary on disk is no evidence: after an upgrade it differs from the running QEMU.
    """
    if status.qemu:
        return KeySet.PASSTHROUGH if status.qemu.offload is None else KeySet.OFFLOAD
    content = _read_content(_get_path(uuid, local_host))
    if b"\noffload=" in content:
        return KeySet.OFFLOAD
    return KeySet.PASSTHROUGH if b"\npassthrough=" in content else KeySet.MELTDOWN


def permits_offload(uuid: str, local_host: LocalHost) -> bool:
    """Return whether the current file of `uuid` lets its guest rely on offload."""
    return b"offload=on" in _get_effective_lines(_read_content(_get_path(uuid, local_host)))


def limit_to_offload(policy: Policy, offloaded: OffloadBits | None) -> Policy:
    """Return `policy` without the values that would expose a guest with the `offloaded` hazards.

    QEMU refuses a file with such a value as a whole, so no other setting in it would apply.
    """
    conflicting_keys = offload.find_conflicting_keys(policy.get_values(), offloaded)
    raised_settings = {
        key: ResolvedSetting(OFFLOAD_MINIMUM[key], "offload") for key in conflicting_keys
    }
    return replace(policy, **raised_settings)  # type: ignore[arg-type]


def get_written_settings(policy: Policy, key_set: KeySet) -> dict[str, ResolvedSetting]:
    """Return the settings of `policy` that a file with `key_set` conveys."""
    settings = policy.get_settings()
    if key_set is KeySet.MELTDOWN:
        return {MELTDOWN.key: policy.meltdown}
    if key_set is KeySet.PASSTHROUGH:
        del settings[OFFLOAD.key], settings[EXEMPTIONS.key]
    return settings


def _get_offload_values(
    domain: DomainConfig, policy: Policy, local_host: LocalHost
) -> dict[str, str]:
    if policy.offload.value == OffloadMode.OFF:
        return {"offload": OffloadMode.OFF}
    # `accept` adds no CPU feature, and keeps those that the XML or the migration stream has.
    values_by_key: dict[str, str] = {
        "offload": OffloadMode.ACCEPT if offload.has_fixed_cpu(domain) else OffloadMode.ON
    }
    # QEMU knows neither the smt mode nor libvirt's core scheduling.
    if policy.smt.value == SmtMode.SHARE or not mds.get_sibling_sharing_reason(domain, local_host):
        values_by_key["offload-check-siblings"] = "off"
    return values_by_key


def _build_content(
    domain: DomainConfig, policy: Policy, local_host: LocalHost, key_set: KeySet
) -> bytes:
    values_by_key: dict[str, str] = {}
    # KVM latches the module parameters at VM creation. Stock KVM would refuse `require`, even on an
    # unaffected CPU.
    if local_host.module_parameter and policy.meltdown.source != MODULE_PARAMETER:
        values_by_key["meltdown"] = policy.meltdown.value
    if key_set >= KeySet.PASSTHROUGH:
        if local_host.mds_parameter and policy.mds.source != MDS_PARAMETER:
            values_by_key["mds"] = policy.mds.value
        if mds.needs_core_scheduling(policy, local_host):
            values_by_key["core-scheduling"] = "on"
        values_by_key["passthrough"], devices = passthrough.get_qemu_settings(policy)
        if devices:
            values_by_key["devices"] = ",".join(devices)
    if key_set >= KeySet.OFFLOAD:
        values_by_key |= _get_offload_values(domain, policy, local_host)
        # Without the key, QEMU would return to the parameter at its start, which may be `allow`.
        keeps_revocation = policy.exemptions.value == ExemptionMode.DENY and (
            b"\nexemptions=" in _read_content(_get_path(domain.uuid, local_host))
        )
        if local_host.exemptions_parameter and (
            policy.exemptions.source != EXEMPTIONS_PARAMETER or keeps_revocation
        ):
            values_by_key["exemptions"] = policy.exemptions.value
    return (
        EMPTY_CONTENT + "".join(f"{key}={value}\n" for key, value in values_by_key.items()).encode()
    )


def _get_effective_lines(content: bytes) -> list[bytes]:
    """Return the lines of `content` that affect a running QEMU, to which `accept` equals `on`."""
    lines = content.replace(b"offload=accept", b"offload=on").splitlines()
    return [line for line in lines if line not in DEFAULT_LINES]


def write_policy_file(
    domain: DomainConfig,
    policy: Policy,
    local_host: LocalHost,
    *,
    key_set: KeySet,
    force: bool = False,
) -> bool:
    """Write the `key_set` of `policy` for `domain`, and return whether the file was replaced.

    QEMU treats each new file as a policy change, which clears a `require` inherited in a migration.
    An unchanged policy is therefore rewritten only if `force` is true.
    """
    policy_path = _get_path(domain.uuid, local_host)
    content = _build_content(domain, policy, local_host, key_set)
    if not force and _get_effective_lines(content) == _get_effective_lines(
        _read_content(policy_path)
    ):
        return False

    create_directory(local_host)
    # Replace the file atomically: QEMU polls it, and the hook and the daemon may write
    # concurrently.
    temporary_path = policy_path.with_name(f".{policy_path.name}.{os.getpid()}")
    try:
        temporary_path.write_bytes(content)
        temporary_path.chmod(0o644)
        temporary_path.replace(policy_path)
    finally:
        temporary_path.unlink(missing_ok=True)
    return True


def remove_policy_file(uuid: str, local_host: LocalHost) -> None:
    _get_path(uuid, local_host).unlink(missing_ok=True)
