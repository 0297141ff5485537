"""Determine through libvirt whether a host can protect guests, with remedies if it cannot."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import libvirt

from ..core.model import ExitStatus, HostBits, MeltdownMode, Status, ToolReason
from ..core.serialization import json_keys
from ..virt import client, probe
from ..virt.cpu import Cpu


class Impact(StrEnum):
    """The effect of an issue on a guest that has no mitigation of its own."""

    REFUSES = "refuses"
    EXPOSES = "exposes"
    UNVERIFIED = "unverified"
    NOTE = "note"


@json_keys("code", "impact", "problem", "remedy")
@dataclass(frozen=True)
class HostIssue:
    code: str
    impact: Impact
    problem: str
    remedy: str


def get_issues_exit_status(issues: Iterable[HostIssue]) -> ExitStatus:
    impacts = {issue.impact for issue in issues}
    if impacts & {Impact.REFUSES, Impact.EXPOSES}:
        return ExitStatus.EXPOSED
    return ExitStatus.UNKNOWN if Impact.UNVERIFIED in impacts else ExitStatus.SAFE


NO_KVM = HostIssue(
    "no-kvm",
    Impact.REFUSES,
    "libvirt cannot use KVM",
    "enable VT-x in the firmware, and load kvm_intel",
)
NO_VMFUNC = HostIssue(
    "no-vmfunc",
    Impact.EXPOSES,
    "the CPU has no VMFUNC",
    "use a host with a Haswell CPU or later",
)
NO_MODULES = HostIssue(
    "no-modules",
    Impact.EXPOSES,
    "EPTI's modules are not loaded",
    "install epti-dkms, drain the host, and run epti host activate",
)
UNSUPPORTED = HostIssue(
    "host-unsupported",
    Impact.EXPOSES,
    "KVM runs without EPT, unrestricted guests or the TDP MMU",
    "load KVM with kvm_intel.ept=1, kvm_intel.unrestricted_guest=1 and kvm.tdp_mmu=1",
)
POLICY_OFF = HostIssue(
    "policy-off",
    Impact.EXPOSES,
    "the Meltdown policy is off",
    "change kvm_intel.epti, /etc/epti/epti.toml or the domain's metadata",
)
STOCK_QEMU = HostIssue(
    "stock-qemu",
    Impact.NOTE,
    "QEMU is not EPTI's, so kvm_intel.epti applies instead of the domain's policy",
    "install EPTI's QEMU, the package epti-qemu",
)
NESTED_HOST = HostIssue(
    "nested-host",
    Impact.NOTE,
    "the host is itself a VM, so each VMFUNC may cause a VM exit, and guests are protected-slow",
    "use a bare-metal host for full speed",
)
NO_MICROCODE = HostIssue(
    "no-microcode",
    Impact.NOTE,
    "the microcode has no MD_CLEAR, so guests cannot be protected from MDS",
    "install intel-microcode, and reboot",
)


@dataclass(frozen=True)
class Readiness:
    cpu: Cpu
    kvm: bool = True
    # The probe domain's status, or the error that prevented its start.
    probe: Status | None = None
    probe_error: str | None = None
    # The start error of a probe domain with a guest's policy, if a probe domain without that policy
    # started.
    refusal: str | None = None
    # A refusal that may not apply, because it depends on a file that this process cannot read.
    unverified_refusal: str | None = None

    @property
    def host(self) -> HostBits | None:
        return self.probe.host if self.probe else None

    @property
    def modules(self) -> bool | None:
        if self.probe and self.probe.reason is ToolReason.NO_MODULES:
            return False
        return None if self.host is None else True

    @property
    def affected(self) -> bool:
        return self.cpu.has_meltdown if self.host is None else HostBits.AFFECTED in self.host

    @property
    def vmfunc(self) -> bool | None:
        return self.cpu.vmfunc if self.host is None else HostBits.VMFUNC in self.host

    @property
    def nested(self) -> bool:
        """Whether the host is itself a VM. Release 0.1.0 does not set HostBits.NESTED."""
        return HostBits.NESTED in (self.host or HostBits(0)) or "hypervisor" in self.cpu.features

    @property
    def issues(self) -> list[HostIssue]:
        """All issues of the host. Missing EPTI components are ignored on an unaffected CPU."""
        issues = [] if self.kvm else [NO_KVM]
        if self.refusal:
            problem = f"a domain with this policy does not start: {self.refusal}"
            remedy = "meet the policy's requirements on the host, or change the domain's policy"
            issues.append(HostIssue("policy-refused", Impact.REFUSES, problem, remedy))
        elif self.unverified_refusal:
            problem = f"a domain with this policy might not start: {self.unverified_refusal}"
            issues.append(
                HostIssue("unverified-policy", Impact.UNVERIFIED, problem, "run this as root")
            )
        if self.affected:
            issues += self._find_meltdown_issues()
        if self.cpu.has_mds and "md-clear" not in self.cpu.features:
            issues.append(NO_MICROCODE)
        return issues

    def _find_meltdown_issues(self) -> Iterator[HostIssue]:
        if self.vmfunc is False:
            yield NO_VMFUNC
        elif self.host is not None and HostBits.SUPPORTED not in self.host:
            yield UNSUPPORTED
        if self.modules is False:
            yield NO_MODULES
            # EPTI's QEMU can be detected only through EPTI's modules.
            yield replace(
                STOCK_QEMU,
                problem="EPTI's QEMU is not installed, or is undetectable without EPTI's modules",
            )
        elif self.modules is None and self.kvm:
            cause = (
                self.probe_error or "its statistics are missing or unknown to this version of epti"
            )
            problem = f"the probe domain could not verify EPTI support: {cause}"
            remedy = (
                "connect with permission to start domains, to libvirt 8.9 and QEMU 7.1 or later"
            )
            yield HostIssue("unverified", Impact.UNVERIFIED, problem, remedy)
        elif self.probe and not self.probe.managed:
            yield STOCK_QEMU
        if self.probe and self.probe.policy is MeltdownMode.OFF:
            yield POLICY_OFF
        if self.nested:
            yield NESTED_HOST


def check_readiness(
    connection: client.Connection, guest_xml: client.Element | None = None
) -> Readiness:
    """Check the host for the guest in `guest_xml`, or for any guest if `guest_xml` is None.

    On a read-only connection no probe domain can start, and the result is unverified.
    """
    cpu = Cpu.from_connection(connection)
    if (
        client.parse_xml(connection.getCapabilities()).find("guest/arch/domain[@type='kvm']")
        is None
    ):
        return Readiness(cpu, kvm=False)
    try:
        return Readiness(cpu, probe=probe.run_probe(connection, guest_xml))
    except libvirt.libvirtError as error:
        if guest_xml is None:
            return Readiness(cpu, probe_error=str(error))
        default_readiness = check_readiness(connection)
        return (
            replace(default_readiness, refusal=str(error))
            if default_readiness.probe
            else default_readiness
        )
