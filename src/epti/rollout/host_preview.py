"""Preview a host configuration for all domains of several hosts."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from ..core.domain_xml import DomainConfig
from ..core.errors import EptiError
from ..core.serialization import json_keys
from ..policy import config
from ..policy.lint import RuleLinter, RuleWarning, WarningCode
from ..policy.settings import PolicyError
from ..policy.toml import MAX_BYTES
from ..status.assessment import parse_policy
from ..status.collector import StatusCollector
from ..status.duplicates import HostFingerprint, find_duplicate_uuids, read_fingerprint
from ..system.local_host import LocalHost
from ..virt import client, ssh
from ..virt.hosts import visit_hosts
from .preview import (
    AdmissionOutcome,
    AdmissionResult,
    PolicyComparison,
    Scope,
    check_admission,
    read_definitions,
)


@json_keys("uri", "domains", "error", "warnings", "unread", unread="unread_domains")
@dataclass(frozen=True)
class HostAdmissionResults:
    uri: str
    domains: Sequence[AdmissionResult] = ()
    # The error message, if the host could not be read.
    error: str | None = None
    # The rule warnings, or None if the host's rules are unreadable, as on a remote host.
    warnings: Sequence[RuleWarning] | None = None
    # The domains whose XML was not read, which the warnings do not take into account.
    unread_domains: Sequence[str] = ()
    fingerprint: HostFingerprint | None = None


def preview_hosts(
    uris: Sequence[str], host_config: Path | None, timeout_seconds: float
) -> list[HostAdmissionResults]:
    """Check the domains of `uris` in parallel, under `host_config` or each host's epti.toml.

    Raise PolicyError if `host_config`, or else the epti.toml of a local host, is invalid.
    """

    def preview_host(uri: str) -> HostAdmissionResults | PolicyError:
        with client.connect(uri) as connection:
            collector = StatusCollector.from_connection(connection)
            all_stats = collector.read_stats()
            if host_config and not collector.local_host:
                host = _preview_over_ssh(uri, collector, all_stats, host_config, timeout_seconds)
            else:
                try:
                    host = _preview_domains(uri, collector, all_stats, host_config)
                except PolicyError as error:
                    return error
            fingerprint = read_fingerprint(collector, all_stats) if len(uris) > 1 else None
            return replace(host, fingerprint=fingerprint)

    with ExitStack() as exit_stack:
        if host_config and not host_config.is_file():
            # A pipe can be read only once.
            with host_config.open("rb") as pipe:
                content = pipe.read(MAX_BYTES + 1)
            host_config = Path(exit_stack.enter_context(NamedTemporaryFile(suffix=".toml")).name)
            host_config.write_bytes(content)
        if host_config:
            config.load_config(host_config)
        results = visit_hosts(preview_host, uris, timeout_seconds)

    hosts = []
    for result in results:
        if isinstance(result.value, PolicyError):
            raise result.value
        hosts.append(result.value or HostAdmissionResults(result.uri, error=result.error))
    duplicate_uuids = find_duplicate_uuids([host.fingerprint for host in hosts])
    return [
        replace(host, domains=[domain for domain in host.domains if domain.uuid not in uuids])
        for host, uuids in zip(hosts, duplicate_uuids, strict=True)
    ]


def _preview_domains(
    uri: str,
    collector: StatusCollector,
    all_stats: Sequence[client.DomainStats],
    host_config: Path | None,
) -> HostAdmissionResults:
    installed_host = collector.local_host
    if host_config:
        collector.local_host = LocalHost(config_override=host_config)
    # Load the file first, so that an invalid file is reported once and not per domain.
    candidate_config = collector.local_host.config if collector.local_host else None
    results: list[AdmissionResult] = []
    definitions: list[DomainConfig] = []
    for domain_stats in all_stats:
        try:
            definitions_by_scope = read_definitions(domain_stats)
        except EptiError as error:
            name, uuid = domain_stats.domain.name(), domain_stats.domain.UUIDString()
            results.append(AdmissionResult(name, uuid, AdmissionOutcome.REFUSED, (str(error),)))
        else:
            results.append(
                check_admission(domain_stats, definitions_by_scope, collector, installed_host)
            )
            definitions += definitions_by_scope.values()
    return HostAdmissionResults(
        uri,
        results,
        warnings=RuleLinter(candidate_config, definitions).find_warnings()
        if candidate_config
        else None,
        unread_domains=[result.name for result in results if not result.policies],
    )


def _preview_over_ssh(
    uri: str,
    collector: StatusCollector,
    all_stats: Sequence[client.DomainStats],
    host_config: Path,
    timeout_seconds: float,
) -> HostAdmissionResults:
    uuids_by_name = {stats.domain.name(): stats.domain.UUIDString() for stats in all_stats}
    return ssh.run_remote_command(
        # getURI resolves an alias.
        uri if ssh.is_ssh_uri(uri) else collector.connection.getURI(),
        ["policy", "validate", "--all", "--host-config", "/dev/stdin"],
        partial(_parse_host_results, uri, uuids_by_name),
        timeout_seconds,
        stdin=host_config.read_bytes(),
    )


def _parse_host_results(
    uri: str, uuids_by_name: Mapping[str, str], document: Any
) -> HostAdmissionResults:
    """Parse the output of `epti policy validate --all --json`, which has no UUIDs in 0.1.0."""
    (host,) = document["hosts"]
    if host["error"]:
        raise EptiError(str(host["error"]))
    domains = [
        AdmissionResult(
            str(domain["name"]),
            str(domain["uuid"]) if "uuid" in domain else uuids_by_name[domain["name"]],
            AdmissionOutcome(domain["outcome"]),
            tuple(map(str, domain["problems"])),
            tuple(map(_parse_comparison, domain["policies"])),
            domain.get("instance_name"),
        )
        for domain in host["domains"]
    ]
    warnings = [
        RuleWarning(str(warning["rule"]), WarningCode(warning["code"]), str(warning["message"]))
        for warning in host["warnings"]
    ]
    return HostAdmissionResults(uri, domains, None, warnings, list(map(str, host["unread"])))


def _parse_comparison(fields: Any) -> PolicyComparison:
    before, after = (fields[key] and parse_policy(fields[key]) for key in ("before", "after"))
    return PolicyComparison(Scope(fields["scope"]), before, after, dict(fields["in_effect"]))
