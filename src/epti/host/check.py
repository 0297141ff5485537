"""The host check: readiness from libvirt, combined with facts from the host's own files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..core.errors import EptiError
from ..core.model import ExemptionState, ExitStatus, HostBits
from ..core.serialization import json_keys
from ..status.collector import StatusCollector
from ..system import kvm_modules
from ..system.local_host import HOOK_PATH, LocalHost
from ..system.pid_file import is_daemon_running
from ..system.versions import ModuleVersions
from ..virt import client
from . import readiness
from .activation import ROLLBACK_MARKER
from .probe_inference import DEFAULT_EMULATOR, DomainXmls, get_default_emulator, infer_readiness
from .readiness import HostIssue, Impact, Readiness

FACT_TITLES = {
    "meltdown": "Affected by Meltdown",
    "mds": "Affected by MDS",
    "kvm": "KVM usable",
    "nested": "Host is a VM",
    "vmfunc": "VMFUNC",
    "mbec": "MBEC",
    "md_clear": "Microcode with MD_CLEAR",
    "smt": "SMT on",
    "secure_boot": "Secure Boot on",
    "modules": "EPTI's modules loaded",
    "activated": "EPTI's modules activated",
    "rolled_back": "Rolled back since boot",
    "offload": "Modules support offload",
    "exemptions": "Modules support exemptions",
    "exemptions_allowed": "Exemptions allowed by default",
    "qemu": "EPTI's QEMU",
    "hook": "libvirt hook installed",
    "daemon": "Daemon running",
}

UNVERIFIED_POLICY = HostIssue(
    "unverified-policy",
    Impact.UNVERIFIED,
    "the host's default Meltdown mode cannot be determined over this connection",
    "run epti check with permission to start domains",
)
SMT_ON = HostIssue(
    "smt-on",
    Impact.NOTE,
    "SMT is on. Without core scheduling, MDS leaks between siblings and smt=isolate is refused",
    "boot the host with nosmt, or use a kernel with CONFIG_SCHED_CORE and EPTI's QEMU",
)
NO_MBEC = HostIssue(
    "no-mbec",
    Impact.NOTE,
    "the CPU has no MBEC, so EPTI tracks the guest's code itself, with one VM exit for each page",
    "no action is required",
)
SIGNATURES_ENFORCED = HostIssue(
    "signatures-enforced",
    Impact.NOTE,
    "Secure Boot or the kernel refuses unsigned modules",
    "sign EPTI's modules, and enroll the key with mokutil, before they replace the stock ones",
)
EXEMPTIONS_BY_DEFAULT = HostIssue(
    "exemptions-by-default",
    Impact.NOTE,
    "root in a new guest may exempt processes from EPTI, and an exempt process can read the"
    " guest's kernel memory",
    "unless that is intended, set kvm_intel.epti_exemptions and epti.toml's default to deny",
)
NO_HOOK = HostIssue(
    "no-hook",
    Impact.NOTE,
    "the libvirt hook is missing, so no policy is checked or applied when a domain starts",
    f"install the package epti, or install {HOOK_PATH} and restart libvirt",
)
NO_DAEMON = HostIssue(
    "no-daemon",
    Impact.NOTE,
    "the daemon is not running, so live changes are not applied and no events are logged",
    "systemctl enable --now epti",
)


@json_keys("uri", "cpu", "microcode", "facts", "lacks", lacks="issues")
@dataclass(frozen=True)
class HostCheck:
    uri: str
    cpu: str | None
    microcode: str | None
    # The value of each key of FACT_TITLES. A fact that cannot be read over the connection is None.
    facts: dict[str, bool | None]
    issues: list[HostIssue]
    # Set by the poller. None for a remote host without a host record.
    module_versions: ModuleVersions | None = None

    @property
    def exit_status(self) -> ExitStatus:
        return readiness.get_issues_exit_status(self.issues)


def check_host(uri: str, *, write: bool) -> HostCheck:
    """Check the host at `uri`. If `write` is true, query KVM and QEMU with a probe domain."""
    with client.connect(uri, write=write) as connection:
        collector = StatusCollector.from_connection(connection)
        return build_host_check(uri, collector, collector.read_stats(), write=write)


def build_host_check(
    uri: str,
    collector: StatusCollector,
    all_stats: Sequence[client.DomainStats],
    *,
    write: bool = False,
    xmls: DomainXmls | None = None,
) -> HostCheck:
    """Check a host, for `epti check`, the dashboard and the metrics.

    `all_stats` contains the statistics of all domains of the host. If `write` is true, the
    connection of `collector` may start a probe domain, so a failed probe adds an `unverified` issue
    unless a more severe issue exists. `xmls` contains the XML of the domains, or is None if the
    caller has not fetched it.
    """
    connection, local_host = collector.connection, collector.local_host
    host_readiness = readiness.check_readiness(connection)
    if local_host and "hypervisor" in local_host.cpu_flags:
        features = tuple(sorted({*host_readiness.cpu.features, "hypervisor"}))
        host_readiness = replace(host_readiness, cpu=replace(host_readiness.cpu, features=features))

    unverified_issues: list[HostIssue] = []
    if host_readiness.modules is None:
        unverified_issues = [
            issue for issue in host_readiness.issues if write and issue.impact is Impact.UNVERIFIED
        ]
        host_readiness = infer_readiness(host_readiness, collector, all_stats, xmls)
        if (
            not unverified_issues
            and host_readiness.affected
            and host_readiness.probe
            and host_readiness.probe.policy is None
        ):
            unverified_issues = [UNVERIFIED_POLICY]

    issues = host_readiness.issues
    facts = _get_libvirt_facts(connection, host_readiness)
    emulator = get_default_emulator(connection)
    if local_host:
        facts |= _get_local_facts(local_host)
        if facts["qemu"] is None:
            facts["qemu"] = local_host.is_epti_qemu(emulator)
        if facts["qemu"]:
            # On stock KVM the probe cannot detect EPTI's QEMU.
            issues = [issue for issue in issues if issue.code != readiness.STOCK_QEMU.code]
        issues += _find_config_issues(local_host)
    issues += _find_fact_issues(facts, local_host, emulator)
    if readiness.get_issues_exit_status(issues) is ExitStatus.SAFE:
        issues += unverified_issues
    return HostCheck(uri, host_readiness.cpu.model, host_readiness.cpu.microcode, facts, issues)


def _get_libvirt_facts(
    connection: client.Connection, host_readiness: Readiness
) -> dict[str, bool | None]:
    """Return every key of FACT_TITLES, with None for each fact that libvirt does not report."""
    cpu_elements = client.parse_xml(connection.getCapabilities()).iterfind(
        "host/topology//cpu[@siblings]"
    )
    has_siblings = [not cpu.get("siblings", "").isdigit() for cpu in cpu_elements]

    def has_module_feature(bit: HostBits) -> bool | None:
        if host_readiness.modules is False:
            return False
        return None if host_readiness.host is None else bit in host_readiness.host

    exemptions = host_readiness.probe.exemptions if host_readiness.probe else None
    if has_module_feature(HostBits.EXEMPTIONS) is False:
        exemptions = ExemptionState.DENY
    return dict.fromkeys(FACT_TITLES) | {
        "meltdown": host_readiness.affected,
        "mds": host_readiness.cpu.has_mds,
        "kvm": host_readiness.kvm,
        "nested": host_readiness.nested,
        "vmfunc": host_readiness.vmfunc,
        "mbec": None if host_readiness.host is None else HostBits.MBEC in host_readiness.host,
        "md_clear": "md-clear" in host_readiness.cpu.features,
        "smt": any(has_siblings) if has_siblings else None,
        "modules": host_readiness.modules,
        "offload": has_module_feature(HostBits.OFFLOAD),
        "exemptions": has_module_feature(HostBits.EXEMPTIONS),
        "exemptions_allowed": exemptions is not ExemptionState.DENY if exemptions else None,
        "qemu": host_readiness.probe.managed if host_readiness.probe else None,
    }


def _get_local_facts(local_host: LocalHost) -> dict[str, bool | None]:
    return {
        "mbec": "ept_mode_based_exec" in local_host.cpu_flags,
        "smt": local_host.smt_active,
        "secure_boot": local_host.secure_boot,
        "modules": local_host.module_parameter is not None,
        "activated": kvm_modules.get_selected_variant(local_host) is kvm_modules.ModuleVariant.EPTI,
        "rolled_back": local_host.get_path(ROLLBACK_MARKER).exists(),
        "hook": local_host.hook_installed,
        "daemon": is_daemon_running(local_host),
    }


def _find_config_issues(local_host: LocalHost) -> list[HostIssue]:
    try:
        _ = local_host.config
    except EptiError as error:
        return [
            HostIssue(
                "bad-config",
                Impact.REFUSES,
                str(error),
                "correct epti.toml; until then no domain can start",
            )
        ]
    return []


def _find_fact_issues(
    facts: dict[str, bool | None], local_host: LocalHost | None, emulator: str = DEFAULT_EMULATOR
) -> Iterator[HostIssue]:
    can_isolate = local_host and local_host.core_scheduling and local_host.is_epti_qemu(emulator)
    if facts["mds"] and facts["smt"] and not can_isolate:
        yield SMT_ON
    if facts["exemptions_allowed"] and (facts["meltdown"] or facts["mds"]):
        yield EXEMPTIONS_BY_DEFAULT
    if not facts["meltdown"]:
        return
    if facts["vmfunc"] and facts["mbec"] is False:
        yield NO_MBEC
    if not facts["modules"] and local_host and local_host.signatures_enforced:
        yield SIGNATURES_ENFORCED
    if facts["hook"] is False:
        yield NO_HOOK
    if facts["daemon"] is False:
        yield NO_DAEMON
