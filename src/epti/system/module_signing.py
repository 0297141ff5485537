"""Determine whether a kernel will require module signatures, and which keys it will trust."""

import hashlib
import re
from collections.abc import Sequence

from .boot_parameter import read_command_line
from .kvm_modules import Kernel, get_running_kernel
from .local_host import LocalHost

SHIM_VARIABLE = "/sys/firmware/efi/efivars/{}-605dab50-e046-4300-abb6-3dd810dd8b23"
FIRMWARE_VARIABLE = "/sys/firmware/efi/efivars/{}-d719b2cb-3d3a-4596-a3bc-dad00e67656f"
# Each tuple has the paths of one certificate list. Only root can read shim's lists in
# mok-variables. Their copies in EFI variables are absent if the firmware has insufficient storage.
MOK_LIST = ("/sys/firmware/efi/mok-variables/MokListRT", SHIM_VARIABLE.format("MokListRT"))
FIRMWARE_LIST = (FIRMWARE_VARIABLE.format("db"),)
REVOCATION_LISTS = (
    ("/sys/firmware/efi/mok-variables/MokListXRT", SHIM_VARIABLE.format("MokListXRT")),
    (FIRMWARE_VARIABLE.format("dbx"),),
)
# `mokutil --ignore-db` makes shim create this variable.
IGNORE_FIRMWARE_LIST = SHIM_VARIABLE.format("MokIgnoreDB")

# module.sig_enforce cannot be reset once it is set, and without a value it is true.
ENFORCING_PARAMETER = re.compile(
    r"""(?<![^\s"'])(module\.sig[-_]enforce(=([1yYtT]|[oO][nN])|(?![^\s"']))"""
    r"|lockdown=(integrity|confidentiality))"
)
ENFORCING_OPTION = re.compile(
    r"^CONFIG_(MODULE_SIG_FORCE|LOCK_DOWN_KERNEL_FORCE_(INTEGRITY|CONFIDENTIALITY))=y", re.MULTILINE
)
# The DER encoding of a TBSCertificate up to its serial number: the SEQUENCE tag, the length in one
# or two bytes, and the optional version.
CERTIFICATE_PREFIX = rb"\x30(?:\x81(.)|\x82(..))(?:\xa0\x03\x02\x01.)?"


def will_enforce_signatures(kernel: Kernel) -> bool | None:
    """Return whether `kernel` will refuse untrusted modules, or None if that is unknown."""
    local_host = kernel.local_host
    build_config = local_host.read_text(f"/boot/config-{kernel.release}")
    if (
        local_host.signatures_enforced
        or ENFORCING_OPTION.search(build_config or "")
        or ENFORCING_PARAMETER.search(read_command_line(local_host, kernel.release))
    ):
        return True
    # sysfs reflects the build configuration of the running kernel only.
    if build_config is None and kernel.release != get_running_kernel(local_host).release:
        return None
    return local_host.signatures_enforced


def is_key_trusted(local_host: LocalHost, signer: str, serial: bytes) -> bool | None:
    """Return whether the certificate of `signer` and `serial` is enrolled and not revoked.

    Return None if that depends on an unreadable list, or on an unknown Secure Boot setting.
    """
    if local_host.secure_boot is False:
        return False
    ignores_firmware_list = local_host.get_path(IGNORE_FIRMWARE_LIST).exists()
    enrolled_lists = [
        _read_certificate_list(local_host, paths)
        for paths in ((MOK_LIST,) if ignores_firmware_list else (MOK_LIST, FIRMWARE_LIST))
    ]
    certificate = _find_certificate(b"".join(filter(None, enrolled_lists)), signer, serial)
    if certificate is None:
        is_incomplete = (
            None in enrolled_lists or _read_certificate_list(local_host, MOK_LIST[:1]) is None
        )
        return None if is_incomplete else False

    revocation_lists = [_read_certificate_list(local_host, paths) for paths in REVOCATION_LISTS]
    revocations = b"".join(filter(None, revocation_lists))
    if certificate in revocations or hashlib.sha256(certificate).digest() in revocations:
        return False
    # Linux loads shim's lists only under Secure Boot.
    return True if local_host.secure_boot and None not in revocation_lists else None


def _read_certificate_list(local_host: LocalHost, paths: Sequence[str]) -> bytes | None:
    """Return the content of the first readable file in `paths`.

    Return b"" if no file exists, and None if files exist but none is readable.
    """
    content: bytes | None = b""
    for path in paths:
        try:
            return local_host.get_path(path).read_bytes()
        except FileNotFoundError:
            continue
        except OSError:
            content = None
    return content


def _find_certificate(certificates: bytes, signer: str, serial: bytes) -> bytes | None:
    """Return the TBSCertificate in `certificates` that has `serial` and the name `signer`."""
    # A positive INTEGER has a leading zero byte if its highest bit is set.
    serial_number = int.from_bytes(serial)
    serial_bytes = serial_number.to_bytes(serial_number.bit_length() // 8 + 1)
    pattern = CERTIFICATE_PREFIX + re.escape(b"\x02" + bytes([len(serial_bytes)]) + serial_bytes)
    for match in re.finditer(pattern, certificates, re.DOTALL):
        length_bytes = match[1] or match[2]
        end_offset = match.start() + 2 + len(length_bytes) + int.from_bytes(length_bytes)
        if signer.encode() in (certificate := certificates[match.start() : end_offset]):
            return certificate
    return None
