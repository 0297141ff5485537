"""Keep the readiness trait of hosts equal to their readiness."""

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ..core.model import ExitStatus
from ..core.serialization import json_keys
from ..host.check import NO_HOOK, check_host
from ..host.readiness import STOCK_QEMU, HostIssue, Impact, get_issues_exit_status
from ..system.local_host import LocalHost
from ..virt import client
from ..virt.hosts import visit_hosts
from .cloud import CloudError
from .placement import PROVIDER_CONFIG_DIRECTORY, TRAIT, Placement, find_provider_config

# The size of the HTTP client's connection pool.
MAX_PARALLEL_REQUESTS = 10
# These are only notes for `epti check`, but with either of them no rule of epti.toml is applied.
UNENFORCED_POLICY_CODES = (STOCK_QEMU.code, NO_HOOK.code)


@json_keys(
    "uri",
    "provider",
    "uuid",
    "ready",
    "lacks",
    "published",
    "changed",
    "error",
    ready="is_ready",
    lacks="issues",
    published="is_published",
    changed="has_changed",
)
@dataclass
class TraitResult:
    uri: str
    # The name and UUID of the host's resource provider.
    provider: str = ""
    uuid: str | None = None
    # None if the readiness is unknown, or was not checked.
    is_ready: bool | None = None
    # The issues that prevent the trait.
    issues: list[HostIssue] = field(default_factory=list)
    # Whether the provider has the trait, or None if Placement did not report it.
    is_published: bool | None = None
    has_changed: bool = False
    error: str | None = None

    @property
    def exit_status(self) -> ExitStatus:
        if self.error:
            return ExitStatus.ERROR
        if self.is_ready is False:
            return ExitStatus.EXPOSED
        return get_issues_exit_status(self.issues)


def find_trait_issues(uri: str) -> list[HostIssue]:
    """Return the issues of the host at `uri` that prevent the trait."""
    # The local host's files replace the probe domain, which nova-compute would see as an instance.
    host_check = check_host(uri, write=not client.is_local_uri(uri))
    return [
        issue
        for issue in host_check.issues
        if issue.impact is not Impact.NOTE or issue.code in UNENFORCED_POLICY_CODES
    ]


def check_hosts(
    uris: Sequence[str],
    timeout_seconds: float,
    find_issues: Callable[[str], list[HostIssue]] = find_trait_issues,
) -> list[TraitResult]:
    """Return a result with the readiness of each of `uris`."""
    results = []
    for visit in visit_hosts(find_issues, uris, timeout_seconds):
        issues = visit.value or []
        if visit.error is not None:
            issues = [
                HostIssue(
                    "unreachable", Impact.UNVERIFIED, visit.error, "check libvirt and the URI"
                )
            ]
        is_unknown = {issue.impact for issue in issues} == {Impact.UNVERIFIED}
        results.append(
            TraitResult(visit.uri, is_ready=None if is_unknown else not issues, issues=issues)
        )
    return results


class Publisher:
    def __init__(
        self,
        placement: Placement,
        uris: Sequence[str],
        timeout_seconds: float,
        provider_name: str | None = None,
    ) -> None:
        """`provider_name`, if given, replaces the hostname of the only element of `uris`."""
        self._placement = placement
        self._uris = uris
        self._timeout_seconds = timeout_seconds
        self._provider_name = provider_name
        # libvirt's hostname by URI, which is Nova's name of the provider. It is retained, so that
        # the trait can be withdrawn from a host that has become unreachable.
        self._hostnames: dict[str, str] = {}
        # A check that has timed out keeps its thread and connection until libvirt returns.
        self._uris_in_check: set[str] = set()

    def publish_traits(self, *, dry_run: bool = False) -> list[TraitResult]:
        """Add the trait to each ready host, and remove it from every other host."""
        results = check_hosts(self._uris, self._timeout_seconds, self._find_issues)
        return self._update_providers(results, dry_run)

    def withdraw_traits(self) -> list[TraitResult]:
        unnamed_uris = [uri for uri in self._uris if uri not in self._hostnames]
        if not self._provider_name:
            visit_hosts(self._read_hostname, unnamed_uris, self._timeout_seconds)
        return self._update_providers([TraitResult(uri) for uri in self._uris], dry_run=False)

    def _read_hostname(self, uri: str) -> None:
        with client.connect(uri) as connection:
            self._hostnames[uri] = connection.getHostname()

    def _find_issues(self, uri: str) -> list[HostIssue]:
        if uri in self._uris_in_check:
            raise client.UnreachableError(f"an earlier check of {uri} has not returned")
        self._uris_in_check.add(uri)
        try:
            self._read_hostname(uri)
            return find_trait_issues(uri)
        finally:
            self._uris_in_check.discard(uri)

    def _get_provider_name(self, uri: str) -> str:
        if provider_name := self._provider_name or self._hostnames.get(uri):
            return provider_name
        if client.is_local_uri(uri):
            # Like libvirt, resolve only a hostname that has no domain.
            return name if "." in (name := socket.gethostname()) else socket.getfqdn()
        try:
            return urlsplit(uri).hostname or uri
        except ValueError:
            return uri

    def _update_providers(self, results: list[TraitResult], dry_run: bool) -> list[TraitResult]:
        for result in results:
            result.provider = self._get_provider_name(result.uri)
        # If several URIs have one hostname, all of them must be ready.
        unready_providers = {result.provider for result in results if not result.is_ready}
        try:
            # If Placement is down, this request fails once instead of once for each host.
            if not self._placement.is_trait_defined() and not dry_run:
                self._placement.define_trait()
        except CloudError as error:
            for result in results:
                result.error = str(error)
            return results

        def update_provider(result: TraitResult) -> TraitResult:
            should_publish = result.provider not in unready_providers
            try:
                result.uuid = self._placement.get_provider_uuid(result.provider)
                if dry_run:
                    result.is_published = self._placement.has_trait(result.uuid)
                else:
                    result.has_changed = self._placement.set_trait(result.uuid, should_publish)
                    result.is_published = should_publish
            except CloudError as error:
                result.error = str(error)
            if not (should_publish or result.error):
                result.error = _check_provider_config(result.uri)
            return result

        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
            return list(executor.map(update_provider, results))


def _check_provider_config(uri: str) -> str | None:
    """Return an error message if `uri` is local, and its nova-compute would undo a withdrawal."""
    if client.is_local_uri(uri) and (
        path := find_provider_config(LocalHost().get_path(PROVIDER_CONFIG_DIRECTORY))
    ):
        return (
            f"nova-compute will add {TRAIT} again from {path}; remove it there, restart"
            " nova-compute, and repeat this command"
        )
    return None
