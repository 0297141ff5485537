"""The core-scheduling cookies that libvirt has assigned to a running domain's vCPU threads."""

import ctypes

from ..core.domain_xml import parse_xml
from ..core.errors import EptiError
from .local_host import PR_SCHED_CORE, PR_SCHED_CORE_GET, LocalHost

PR_SCHED_CORE_SCOPE_THREAD = 0


def get_cookie(thread_id: int) -> int | None:
    """Return the cookie of `thread_id`, 0 if the thread has no cookie, or None on failure.

    The query requires ptrace read access to the thread.
    """
    cookie = ctypes.c_uint64()
    arguments = map(ctypes.c_ulong, (PR_SCHED_CORE_GET, thread_id, PR_SCHED_CORE_SCOPE_THREAD))
    return_code = ctypes.CDLL(None).prctl(PR_SCHED_CORE, *arguments, ctypes.byref(cookie))
    return cookie.value if return_code == 0 else None


def has_vcpu_cookies(domain_name: str, local_host: LocalHost) -> bool | None:
    """Return whether each vCPU thread in libvirt's status file for `domain_name` has a cookie.

    Return None if the file or a cookie is unreadable.
    """
    status_path = f"/run/libvirt/qemu/{domain_name}.xml"
    if (content := local_host.read_restricted_text(status_path)) is None:
        return None
    try:
        status_xml = parse_xml(content.encode(), status_path)
    except EptiError:
        return False
    cookies = [
        get_cookie(int(vcpu.get("pid", ""))) for vcpu in status_xml.iterfind("vcpus/vcpu[@pid]")
    ]
    if not cookies or 0 in cookies:
        return False
    return None if None in cookies else True
