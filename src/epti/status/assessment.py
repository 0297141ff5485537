"""The host-side assessment of a domain, and the record that publishes it to remote clients.

A read-only connection exposes KVM's statistics and the domain's XML, but neither epti.toml nor
sysfs. So the daemon stores its assessment in the running domain's metadata. Migration and save copy
metadata, so a record is valid only for the host name, domain ID and XML in its digest. Enforcement
never depends on a record.
"""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import libvirt
from lxml import etree

from ..core.domain_xml import DomainConfig
from ..core.model import Finding, Reason, State, ToolReason
from ..core.serialization import json_keys, serialize_object
from ..enforcement import admission, mds, passthrough
from ..policy import metadata
from ..policy.resolve import BUILT_IN_LAYER, Policy, ResolvedSetting
from ..policy.settings import (
    EXEMPTIONS,
    MELTDOWN,
    OFFLOAD,
    PASSTHROUGH,
    SETTINGS,
    SMT,
    PolicyError,
    Setting,
)
from ..system.kvm_modules import ModuleVariant
from ..system.local_host import LocalHost
from ..system.versions import ModuleVersions, QemuVersion, get_module_versions, read_qemu_version
from ..virt import client

RECORD_TAG = f"{{{metadata.RECORD_NAMESPACE}}}record"
RECORD_PREFIX = "epti-record"
# The member `recorded` of a record. It cannot match inside a JSON string, whose quotes are escaped.
TIMESTAMP_PATTERN = re.compile(r'"recorded": ?"([\w:+-]+)"')
# The settings that the records of release 0.1.0 lack.
OPTIONAL_SETTING_KEYS = (OFFLOAD.key, EXEMPTIONS.key)
REASONS_BY_CODE: dict[str, Reason | ToolReason] = {
    reason.value: reason for reason in (*Reason, *ToolReason)
}


@json_keys(
    "policy",
    "error",
    "mds",
    "dma",
    "siblings_isolated",
    "unmet",
    "refusals",
    "smt_active",
    "default_meltdown",
    "recorded",
    "modules",
    "qemu",
)
@dataclass(frozen=True)
class Assessment:
    # The resolved policy. None if it is invalid or unreadable, in which case `error` is set.
    policy: Policy | None
    error: str | None
    # The host's MDS finding, or None if the finding depends only on KVM.
    mds: Finding | None
    dma: Finding
    # Whether the host isolates sibling threads, excluding QEMU's core scheduling, which QEMU
    # reports in its statistics. None if an input is unreadable; release 0.1.0 parses None as False.
    siblings_isolated: bool | None
    # The keys ("smt", "passthrough") of the settings that the host does not satisfy.
    unmet: tuple[str, ...] = ()
    # The reasons for which the hook would currently refuse to start the domain.
    refusals: tuple[str, ...] = ()
    smt_active: bool = True
    # The Meltdown mode of a domain without a rule or metadata policy. None in records of release
    # 0.1.0.
    default_meltdown: ResolvedSetting | None = None
    # The timestamp of the host record, if the assessment was read from a host record.
    recorded: str | None = field(default=None, compare=False)
    # The versions of the host's modules and of the domain's QEMU. None in records of release 0.1.0.
    modules: ModuleVersions | None = None
    qemu: QemuVersion | None = None


def assess_domain(domain: DomainConfig, local_host: LocalHost) -> Assessment:
    policy, error = None, None
    refusals_by_key: dict[str, object] = {}
    try:
        policy = admission.resolve_domain_policy(domain, local_host)
    except PolicyError as exception:
        error = str(exception)
    else:
        refusals_by_key = {
            SMT.key: mds.get_refusal_reasons(domain, policy, local_host),
            PASSTHROUGH.key: passthrough.get_refusal_reasons(domain, policy, local_host),
        }
    return Assessment(
        policy,
        error,
        mds.compute_host_finding(domain, local_host),
        passthrough.compute_finding(domain, policy, local_host),
        siblings_isolated=mds.are_siblings_isolated(domain, local_host),
        unmet=tuple(key for key, refusal_reasons in refusals_by_key.items() if refusal_reasons),
        refusals=tuple(
            admission.get_refusal_reasons(domain, policy, local_host) if policy else [str(error)]
        ),
        smt_active=local_host.smt_active,
        default_meltdown=_get_default_meltdown(domain, local_host) if policy else None,
        modules=get_module_versions(local_host),
        qemu=read_qemu_version(domain, local_host),
    )


def _get_default_meltdown(domain: DomainConfig, local_host: LocalHost) -> ResolvedSetting:
    default_domain = replace(domain, rule_identity=("", ""), project=(), flavor=(), metadata=())
    return admission.resolve_domain_policy(default_domain, local_host).meltdown


def _compute_input_digest(domain: DomainConfig, hostname: str) -> str:
    """Return a digest of those inputs of an assessment that a remote client can read."""
    policies = [
        [(element.tag, sorted(element.items())) for element in policy_element.iter()]
        for policy_element in metadata.find_policy_elements(domain)
    ]
    devices = [serialize_object(device) for device in domain.devices]
    identity = [hostname, domain.uuid, domain.domain_id, domain.name, domain.project, domain.flavor]
    return hashlib.sha256(json.dumps([identity, devices, policies]).encode()).hexdigest()[:32]


def write_record(
    virt_domain: client.Domain, domain: DomainConfig, hostname: str, assessment: Assessment
) -> None:
    """Write the host record to the live definition of `virt_domain` only."""
    timestamp = datetime.now(UTC).isoformat(timespec="seconds")
    element = etree.Element("record", basis=_compute_input_digest(domain, hostname))
    element.text = json.dumps(
        replace(assessment, recorded=timestamp), separators=(",", ":"), default=serialize_object
    )
    virt_domain.setMetadata(
        libvirt.VIR_DOMAIN_METADATA_ELEMENT,
        etree.tostring(element, encoding="unicode"),
        RECORD_PREFIX,
        metadata.RECORD_NAMESPACE,
        libvirt.VIR_DOMAIN_AFFECT_LIVE,
    )


def remove_record(virt_domain: client.Domain) -> None:
    virt_domain.setMetadata(
        libvirt.VIR_DOMAIN_METADATA_ELEMENT,
        None,
        None,
        metadata.RECORD_NAMESPACE,
        libvirt.VIR_DOMAIN_AFFECT_LIVE,
    )


def read_record(domain: DomainConfig, hostname: str) -> Assessment | None:
    """Return the record in `domain`, or None if it is missing, stale or malformed."""
    record_element = next(
        (
            metadata_element
            for metadata_element in domain.metadata
            if metadata_element.tag == RECORD_TAG
        ),
        None,
    )
    if record_element is None or record_element.get("basis") != _compute_input_digest(
        domain, hostname
    ):
        return None
    text = record_element.text or ""
    if not (timestamp_match := TIMESTAMP_PATTERN.search(text)):
        return None
    assessment = _parse_record(text[: timestamp_match.start(1)] + text[timestamp_match.end(1) :])
    return assessment and replace(assessment, recorded=timestamp_match[1])


@lru_cache(maxsize=256)
def _parse_record(text: str) -> Assessment | None:
    """Parse a record's JSON `text`, except for its timestamp. Many domains have equal texts."""
    try:
        fields = json.loads(text)
        default_setting = dict(fields).get("default_meltdown")
        return Assessment(
            None if fields["policy"] is None else parse_policy(fields["policy"]),
            fields["error"],
            None if fields["mds"] is None else _parse_finding(fields["mds"]),
            _parse_finding(fields["dma"]),
            None if fields["siblings_isolated"] is None else fields["siblings_isolated"] is True,
            tuple(map(str, fields["unmet"])),
            tuple(map(str, fields["refusals"])),
            fields["smt_active"] is not False,
            _parse_setting(MELTDOWN, **default_setting) if default_setting else None,
            modules=parse_module_versions(fields.get("modules")),
            qemu=_parse_qemu_version(fields.get("qemu")),
        )
    except (ValueError, TypeError, KeyError, RecursionError, PolicyError):
        return None


def _parse_optional[Value](value_type: Callable[[Any], Value], value: object) -> Value | None:
    return None if value is None else value_type(value)


def parse_module_versions(fields: Any) -> ModuleVersions | None:
    if fields is None:
        return None
    return ModuleVersions(
        _parse_optional(ModuleVariant, fields["flavour"]),
        _parse_optional(str, fields["loaded"]),
        _parse_optional(str, fields["installed"]),
        _parse_optional(bool, fields["outdated"]),
    )


def _parse_qemu_version(fields: Any) -> QemuVersion | None:
    if fields is None:
        return None
    return QemuVersion(
        version=_parse_optional(str, fields["version"]),
        package=_parse_optional(str, fields["package"]),
        is_outdated=_parse_optional(bool, fields["outdated"]),
    )


def _parse_finding(fields: Any) -> Finding:
    return Finding(State(fields["state"]), REASONS_BY_CODE[fields["reason"]])


@lru_cache(maxsize=1024, typed=True)
def _parse_setting(
    setting: Setting, value: object, source: object, overruled: object
) -> ResolvedSetting:
    return ResolvedSetting(
        setting.validate_value(value, "record"), str(source), str(overruled) if overruled else None
    )


def parse_policy(fields: Any) -> Policy:
    settings = {
        setting.key: _parse_setting(setting, **fields[setting.key])
        if setting.key in fields or setting.key not in OPTIONAL_SETTING_KEYS
        else _parse_setting(setting, setting.default, BUILT_IN_LAYER.source, None)
        for setting in SETTINGS
    }
    devices = None if fields["devices"] is None else tuple(map(str, fields["devices"]))
    return Policy(**settings, needs_guest_iommu=bool(fields["needs_guest_iommu"]), devices=devices)
