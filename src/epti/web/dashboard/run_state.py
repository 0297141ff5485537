"""The description of a domain that libvirt does not report as running."""

import libvirt

from ...host.poller import DomainSnapshot
from ...virt.phase import DomainState

CRASHED = "crashed"
SHUT_OFF_BY_CRASH = "shut off by crash"
TEXTS_BY_STATE: dict[int | None, str] = {
    libvirt.VIR_DOMAIN_PAUSED: "paused",
    libvirt.VIR_DOMAIN_SHUTDOWN: "shutting down",
    libvirt.VIR_DOMAIN_SHUTOFF: "shut off",
    libvirt.VIR_DOMAIN_CRASHED: CRASHED,
    libvirt.VIR_DOMAIN_PMSUSPENDED: "suspended",
}
TEXTS_BY_STATE_AND_REASON: dict[DomainState, str] = {
    (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_CRASHED): CRASHED,
    (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_IOERROR): "paused by I/O error",
    (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_WATCHDOG): "paused by watchdog",
    (libvirt.VIR_DOMAIN_SHUTOFF, libvirt.VIR_DOMAIN_SHUTOFF_CRASHED): SHUT_OFF_BY_CRASH,
}


def get_run_state(guest: DomainSnapshot) -> str | None:
    """Return the text for the libvirt state of `guest`, or None if it is running or unknown."""
    state = guest.libvirt_state
    return TEXTS_BY_STATE_AND_REASON.get(state) or TEXTS_BY_STATE.get(state[0])


def is_crashed(guest: DomainSnapshot) -> bool:
    """Return whether the guest has crashed, and its QEMU process still exists."""
    return get_run_state(guest) == CRASHED
