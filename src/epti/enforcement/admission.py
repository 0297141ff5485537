"""Check whether the local host can start a domain under its policy."""

from ..core.domain_xml import DomainConfig
from ..core.model import HostBits, MeltdownMode, OffloadMode
from ..policy.resolve import Policy, resolve_policy
from ..policy.settings import Layer
from ..system.local_host import OFFLOAD_QEMU_MARKER, LocalHost
from . import mds, offload, passthrough

NESTED_PARAMETER_PATH = "/sys/module/kvm_intel/parameters/nested"


def resolve_domain_policy(
    domain: DomainConfig, local_host: LocalHost, metadata_override: Layer | None = None
) -> Policy:
    return resolve_policy(
        domain,
        local_host.config,
        local_host.module_parameter,
        local_host.mds_parameter,
        metadata_override,
        exemptions_parameter=local_host.exemptions_parameter,
    )


def get_refusal_reasons(
    domain: DomainConfig,
    policy: Policy,
    local_host: LocalHost,
    *,
    can_write_policy_file: bool = True,
    include_qemu_checks: bool = True,
) -> list[str]:
    """Return every reason to refuse the start of `domain` under `policy`.

    Only meltdown=require, offload=on, smt=isolate and the passthrough modes can refuse a start.
    If `include_qemu_checks` is true, also predict the refusals that QEMU makes at a cold boot.
    """
    reasons = []
    if policy.meltdown.value == MeltdownMode.REQUIRE and local_host.has_meltdown is not False:
        reason = _get_unprotected_reason(domain, local_host, can_write_policy_file)
        reasons += [f"meltdown={policy.meltdown} cannot be met: {reason}"] if reason else []
    if policy.offload.value == OffloadMode.ON:
        reasons += [
            f"offload={policy.offload} cannot be met: {reason}"
            for reason in (
                _get_offload_host_reason(domain, policy, local_host, can_write_policy_file),
                _get_offload_guest_reason(domain, local_host, include_qemu_checks),
            )
            if reason
        ]
    # Searching the QEMU binary is slow, so search it only if the result depends on it.
    if mds.get_refusal_reasons(domain, policy, local_host):
        can_isolate = can_write_policy_file and local_host.is_epti_qemu(domain.emulator)
        reasons += mds.get_refusal_reasons(domain, policy, local_host, qemu_can_isolate=can_isolate)
    return reasons + passthrough.get_refusal_reasons(domain, policy, local_host)


def _get_kvm_reason(domain: DomainConfig, local_host: LocalHost) -> str | None:
    """Return why KVM cannot protect `domain`, whatever its policy, or None."""
    if not domain.uses_kvm:
        return "the domain does not use KVM"
    if local_host.module_parameter is None:
        return "EPTI's KVM modules are not loaded"
    if local_host.kvm_bits is None:
        return "/dev/kvm cannot be opened to query the modules' capabilities"
    if HostBits.SUPPORTED not in local_host.kvm_bits:
        return "the CPU or KVM lacks a feature that EPTI requires; see `epti check`"
    return None


def _get_unprotected_reason(
    domain: DomainConfig, local_host: LocalHost, can_write_policy_file: bool
) -> str | None:
    if reason := _get_kvm_reason(domain, local_host):
        return reason
    # If the VMM sets no policy, KVM applies the module parameter.
    if local_host.module_parameter is MeltdownMode.REQUIRE:
        return None
    parameter_text = f"kvm_intel.epti is {local_host.module_parameter}"
    if not local_host.is_epti_qemu(domain.emulator):
        return f"{domain.emulator} is not EPTI's QEMU, and {parameter_text}"
    if not can_write_policy_file:
        return f"a session libvirt cannot write QEMU's policy file, and {parameter_text}"
    return None


def _get_offload_host_reason(
    domain: DomainConfig, policy: Policy, local_host: LocalHost, can_write_policy_file: bool
) -> str | None:
    """Return why the guest cannot leave Meltdown to this host. QEMU decides about MDS."""
    if local_host.has_meltdown is False:
        return None
    if reason := _get_kvm_reason(domain, local_host):
        return reason
    if HostBits.OFFLOAD not in (local_host.kvm_bits or HostBits(0)):
        return "the loaded modules are a version of EPTI that does not enforce offload"
    if not local_host.is_epti_qemu(domain.emulator, OFFLOAD_QEMU_MARKER):
        return f"{domain.emulator} is not EPTI's QEMU, or is a version without offload"
    if not can_write_policy_file:
        return "a session libvirt cannot write QEMU's policy file"
    if policy.meltdown.value == MeltdownMode.OFF:
        return f"meltdown={policy.meltdown} would leave the guest exposed"
    return None


def _get_offload_guest_reason(
    domain: DomainConfig, local_host: LocalHost, include_qemu_checks: bool
) -> str | None:
    if local_host.has_meltdown is False and local_host.has_mds is False:
        return None
    if reason := offload.find_unsupported_guest_reason(domain):
        return reason
    if (
        include_qemu_checks
        and not offload.has_fixed_cpu(domain)
        and offload.has_vmx(
            domain.element, is_nested_enabled=local_host.read_text(NESTED_PARAMETER_PATH) == "Y"
        )
    ):
        return (
            "the guest has VMX, and EPTI does not protect nested guests; add"
            " <feature policy='disable' name='vmx'/> to its <cpu>"
        )
    return None
