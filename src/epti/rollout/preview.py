"""Preview the policy changes and refusals that a host configuration would cause."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

import libvirt

from ..core.domain_xml import DomainConfig
from ..core.errors import EptiError
from ..core.model import MeltdownMode, Reason, State, Status, ToolReason
from ..core.reasons import EXPLANATIONS
from ..core.serialization import json_keys
from ..enforcement import mds
from ..policy import metadata
from ..policy.resolve import Policy
from ..status import report
from ..status.assessment import Assessment, assess_domain
from ..status.collector import StatusCollector, is_busy
from ..system.local_host import LocalHost
from ..virt import client
from . import blocking


class AdmissionOutcome(StrEnum):
    ADMITTED = "admitted"
    REFUSED = "refused"
    UNKNOWN = "unknown"


class Scope(StrEnum):
    """One of a domain's definitions, named as in virsh."""

    LIVE = "live"
    CONFIG = "config"


@json_keys("scope", "before", "after", "in_effect")
@dataclass(frozen=True)
class PolicyComparison:
    """The policies of one definition. `before` or `after` is None if invalid or unreadable."""

    scope: Scope
    # The policy under the installed epti.toml, and the policy under the candidate epti.toml.
    before: Policy | None
    after: Policy | None
    # The effective values that differ from `before`, by key. They apply until the next reload.
    in_effect: Mapping[str, str]


@json_keys("name", "uuid", "instance_name", "outcome", "problems", "policies")
@dataclass(frozen=True)
class AdmissionResult:
    name: str
    uuid: str
    outcome: AdmissionOutcome
    problems: tuple[str, ...] = ()
    policies: tuple[PolicyComparison, ...] = ()
    instance_name: str | None = None


def read_definitions(domain_stats: client.DomainStats) -> dict[Scope, DomainConfig]:
    """Return a domain's definitions, or an empty dict if XMLDesc would block.

    A restart uses the persistent definition. A restore or migration uses the live definition.
    """
    if is_busy(domain_stats):
        return {}
    virt_domain = domain_stats.domain
    flags_by_scope = {Scope.LIVE: 0} if virt_domain.isActive() else {}
    flags_by_scope |= (
        {Scope.CONFIG: libvirt.VIR_DOMAIN_XML_INACTIVE} if virt_domain.isPersistent() else {}
    )
    return {
        scope: DomainConfig.from_xml(virt_domain.XMLDesc(xml_flags))
        for scope, xml_flags in flags_by_scope.items()
    }


def check_admission(
    domain_stats: client.DomainStats,
    definitions: Mapping[Scope, DomainConfig],
    collector: StatusCollector,
    installed_host: LocalHost | None,
) -> AdmissionResult:
    """Check `definitions` under the epti.toml of `collector`, and compare with `installed_host`.

    `installed_host` provides the installed epti.toml, and is None for a remote host.
    """
    domain_name, status = domain_stats.domain.name(), collector.get_status(domain_stats)
    refusals: list[str] = []
    unknown_reasons = [] if definitions else [EXPLANATIONS[ToolReason.UNREADABLE]]
    is_unaffected = collector.local_host is not None and collector.local_host.has_meltdown is False
    prediction = blocking.get_prediction(domain_stats)
    is_undetermined = (
        status.state is State.UNKNOWN or status.reason is Reason.POLICY_OFF
    ) and prediction.state not in blocking.ADMITTED_STATES
    comparisons = []
    for scope, domain in definitions.items():
        assessment = collector.assess_domain(domain)
        comparisons.append(_compare_policies(scope, domain, status, assessment, installed_host))
        if assessment:
            meltdown_mode = assessment.policy.meltdown.value if assessment.policy else None
            for reason in assessment.refusals:
                (unknown_reasons if mds.is_unverified_refusal(reason) else refusals).append(reason)
            if scope is Scope.LIVE and assessment.policy:
                values = assessment.policy.get_values()
                refusals += blocking.find_offload_conflicts(values, status).values()
            if meltdown_mode == MeltdownMode.REQUIRE:
                refusals += blocking.find_block_causes(status, prediction)
            if (
                scope is Scope.LIVE
                and meltdown_mode == MeltdownMode.REQUIRE
                and is_undetermined
                and not is_unaffected
            ):
                cause = domain_stats.stats_error or f"it is {status}"
                unknown_reasons.append(
                    f"cannot determine whether meltdown=require would pause the guest: {cause}"
                )
            continue
        unknown_reasons.append(
            "its metadata is valid; to check its next start, run this command on its host"
        )
        try:
            metadata.parse_domain_policy(domain)
        except EptiError as error:
            refusals.append(str(error))
    outcome = (
        AdmissionOutcome.REFUSED
        if refusals
        else AdmissionOutcome.UNKNOWN
        if unknown_reasons
        else AdmissionOutcome.ADMITTED
    )
    return AdmissionResult(
        domain_name,
        domain_stats.domain.UUIDString(),
        outcome,
        tuple(dict.fromkeys(refusals or unknown_reasons)),
        tuple(comparisons),
        next((domain.instance_name for domain in definitions.values()), None),
    )


def _compare_policies(
    scope: Scope,
    domain: DomainConfig,
    status: Status,
    candidate_assessment: Assessment | None,
    installed_host: LocalHost | None,
) -> PolicyComparison:
    new_policy = candidate_assessment.policy if candidate_assessment else None
    current_assessment = (
        assess_domain(domain, installed_host) if installed_host else candidate_assessment
    )
    old_policy = current_assessment.policy if current_assessment else None
    if scope is Scope.CONFIG:
        return PolicyComparison(scope, old_policy, new_policy, {})
    domain_report = report.build_report(
        domain.name, domain.uuid, status, domain, current_assessment
    )
    effective_values = {
        key: value
        for key, value in domain_report.in_effect.items()
        if key in domain_report.drift or not old_policy
    }
    return PolicyComparison(scope, old_policy, new_policy, effective_values)
