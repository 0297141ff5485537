"""Infer what a probe domain would report, for a connection that cannot start one.

The input is the host's files for a local connection, and its running guests for a remote one.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from ..core.domain_xml import DomainConfig
from ..core.errors import EptiError
from ..core.model import ExemptionState, MeltdownMode, State, Status, ToolReason
from ..enforcement import admission, mds
from ..policy import metadata
from ..policy.resolve import MODULE_PARAMETER, resolve_policy
from ..policy.settings import MELTDOWN
from ..status.collector import XML_TIMEOUT_SECONDS, StatusCollector, fetch_domain_xmls
from ..system.local_host import LocalHost
from ..virt import client, probe
from .readiness import Readiness

DEFAULT_EMULATOR = "/usr/bin/qemu-system-x86_64"
# The sources of a policy that apply to every domain of a host.
HOST_WIDE_SOURCES = (MODULE_PARAMETER, "defaults", "minimum")
# Each sampled guest requires one XMLDesc call.
MAX_SAMPLED_GUESTS = 32

# Domain XML by UUID. None if the domain was busy, or if XMLDesc failed or timed out.
type DomainXmls = Mapping[str, str | None]


def get_default_emulator(connection: client.Connection) -> str:
    """Return the path of libvirt's default QEMU for a KVM domain without an <emulator>."""
    capabilities = client.parse_xml(connection.getCapabilities())
    architecture_path = "guest/arch[@name='x86_64']"
    return (
        capabilities.findtext(f"{architecture_path}/domain[@type='kvm']/emulator")
        or capabilities.findtext(f"{architecture_path}/emulator")
        or DEFAULT_EMULATOR
    )


def get_cache_key(all_stats: Sequence[client.DomainStats], xmls: DomainXmls) -> Hashable:
    """Return a value that changes when the guest data that `infer_readiness` uses changes."""
    return tuple(
        (guest.domain.ID(), guest.status.policy, hash(xmls[guest.domain.UUIDString()]))
        for guest in _sample_guests(all_stats)
    )


def infer_readiness(
    readiness: Readiness,
    collector: StatusCollector,
    all_stats: Sequence[client.DomainStats],
    xmls: DomainXmls | None,
) -> Readiness:
    """Return `readiness` with an inferred probe, whose `policy` is None if it is unknown.

    If `xmls` is None, fetch the XML of the sampled guests.
    """
    guests = _sample_guests(all_stats)
    if collector.local_host:
        return _infer_from_files(readiness, collector.connection, collector.local_host, guests)
    if not guests:
        return readiness
    newest_status = guests[0].status
    if newest_status.reason is ToolReason.NO_MODULES:
        return replace(readiness, probe=newest_status)
    is_managed = any(guest.status.managed for guest in guests)
    default_mode = _infer_default_mode(collector, guests, xmls)
    # One guest's offload and exemptions do not show the host's defaults.
    status = replace(
        newest_status, managed=is_managed, policy=default_mode, offload=None, exemptions=None
    )
    return replace(readiness, probe=status)


def resolve_default_mode(
    local_host: LocalHost, module_parameter: MeltdownMode | None, config_applies: bool | None
) -> MeltdownMode | None:
    """Return the Meltdown mode of a new guest without a policy.

    `module_parameter` is the value of kvm_intel.epti. `config_applies` is whether epti.toml applies
    to that guest, or None if that is unknown. Return None if `config_applies` is None and would
    determine whether the mode is `off`.
    """
    try:
        policy = resolve_policy(
            DomainConfig.from_xml(probe.build_probe_xml()),
            local_host.config,
            module_parameter,
            None,
        )
    except EptiError:
        return module_parameter
    configured_mode = MeltdownMode(policy.meltdown.value)
    if config_applies is None and (module_parameter is MeltdownMode.OFF) != (
        configured_mode is MeltdownMode.OFF
    ):
        return None
    return configured_mode if config_applies else module_parameter


def _resolve_default_exemptions(
    local_host: LocalHost, domain: DomainConfig, config_applies: bool | None
) -> ExemptionState | None:
    """Return the exemption setting of `domain`, which has no policy, or None if it is unknown."""
    if (parameter := local_host.exemptions_parameter) is None:
        return None
    if config_applies is False:
        return ExemptionState(parameter)
    try:
        mode = admission.resolve_domain_policy(domain, local_host).exemptions.value
    except EptiError:
        return None
    return ExemptionState(mode) if config_applies or mode == parameter else None


def _sample_guests(all_stats: Sequence[client.DomainStats]) -> list[client.DomainStats]:
    """Return the most recently started guests that have KVM statistics, the newest first."""
    readable_stats = (domain_stats for domain_stats in all_stats if domain_stats.stats)
    return sorted(readable_stats, key=lambda domain_stats: -domain_stats.domain.ID())[
        :MAX_SAMPLED_GUESTS
    ]


def _infer_from_files(
    readiness: Readiness,
    connection: client.Connection,
    local_host: LocalHost,
    guests: Sequence[client.DomainStats],
) -> Readiness:
    newest_status = guests[0].status if guests else None
    emulator = get_default_emulator(connection)
    is_managed = local_host.is_epti_qemu(emulator)
    is_session = urlsplit(connection.getURI()).path == "/session"
    domain = replace(DomainConfig.from_xml(probe.build_probe_xml()), emulator=emulator)

    config_applies = False if is_session else local_host.hook_installed
    if not is_managed:
        # If a guest is managed, `emulator` is a wrapper script or EPTI's QEMU was uninstalled.
        config_applies = (
            None if config_applies and newest_status and newest_status.managed else False
        )

    mode = resolve_default_mode(local_host, local_host.module_parameter, config_applies)

    refusals = []
    # Without access to /dev/kvm, admission would refuse domains that the hook admits as root.
    if local_host.hook_installed and local_host.kvm_bits is not None:
        # check_host reports an invalid epti.toml as `bad-config`.
        with suppress(EptiError):
            policy = admission.resolve_domain_policy(domain, local_host)
            refusals = admission.get_refusal_reasons(
                domain, policy, local_host, can_write_policy_file=not is_session
            )

    status = Status(State.EXPOSED, ToolReason.NO_MODULES)
    if local_host.module_parameter is not None:
        host_bits = local_host.kvm_bits or (newest_status.host if newest_status else None)
        status = Status(
            State.UNKNOWN,
            ToolReason.UNREADABLE,
            mode,
            host=host_bits,
            managed=is_managed,
            exemptions=_resolve_default_exemptions(local_host, domain, config_applies),
        )
    if all(map(mds.is_unverified_refusal, refusals)):
        return replace(readiness, probe=status, unverified_refusal="; ".join(refusals) or None)
    return replace(readiness, probe=status, refusal="; ".join(refusals))


def _infer_default_mode(
    collector: StatusCollector, guests: Sequence[client.DomainStats], xmls: DomainXmls | None
) -> MeltdownMode | None:
    """Return the Meltdown mode of the newest guest that inherits the host's default, or None."""
    guest_xmls = (
        fetch_domain_xmls(guests, XML_TIMEOUT_SECONDS)
        if xmls is None
        else [xmls[guest.domain.UUIDString()] for guest in guests]
    )
    for guest, xml in zip(guests, guest_xmls, strict=True):
        # Do not fall back to an older guest, which may have started under another default.
        if xml is None:
            return None
        if mode := _get_inherited_mode(collector, guest.status, DomainConfig.from_xml(xml)):
            return mode
    return None


def _get_inherited_mode(
    collector: StatusCollector, status: Status, domain: DomainConfig
) -> MeltdownMode | None:
    """Return the host's default mode as inferred from `domain` and its `status`, or None."""
    host_record = collector.assess_domain(domain)
    if host_record and (host_record.policy is None or host_record.refusals):
        return None
    setting = host_record.policy.meltdown if host_record and host_record.policy else None
    default_setting = host_record.default_meltdown if host_record else None
    if setting and default_setting and setting.source not in HOST_WIDE_SOURCES and status.managed:
        return MeltdownMode(default_setting.value)
    setting = setting if status.managed else default_setting or setting
    if setting and setting.source == MODULE_PARAMETER:
        # The daemon records the current parameter, and KVM reports the one at the guest's start.
        return MeltdownMode(setting.value)
    if not status.managed:
        return status.policy
    if setting:
        if setting.source not in HOST_WIDE_SOURCES:
            return None
        return MeltdownMode.OFF if setting.value == MeltdownMode.OFF else status.policy
    try:
        return (
            None if MELTDOWN.key in metadata.parse_domain_policy(domain).values else status.policy
        )
    except EptiError:
        return None
