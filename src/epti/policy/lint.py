"""Warnings about rules that are valid, but may not match the intended domains."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice

from ..core.domain_xml import DomainConfig
from ..core.serialization import json_keys
from .config import Config
from .rules import (
    NOVA_SELECTORS,
    PROPERTY_SELECTORS,
    Rule,
    Selectors,
    find_tenant_selector,
    get_selector_kind,
)
from .settings import UUID, quote_value

MAX_LISTED_VALUES = 5
# Keystone generates a project's ID as a UUID without hyphens.
PROJECT_ID_PATTERN = re.compile(rf"[0-9a-f]{{32}}|{UUID}")


class WarningCode(StrEnum):
    NO_MATCH = "no-match"
    UNUSED_VALUES = "unused-values"
    NO_NOVA_METADATA = "no-nova-metadata"
    PROJECT_NAME = "project-name"
    STALE_PROJECT_NAME = "stale-project-name"
    NO_PROJECT = "no-project"
    NO_FLAVOR_ID = "no-flavor-id"
    DISPLAY_NAME = "display-name"
    NO_PROPERTIES = "no-properties"
    UNUSED_EXCLUSION = "unused-exclusion"
    TENANT_SELECTOR = "tenant-selector"
    ANY_TENANT = "any-tenant"


@json_keys("rule", "code", "message")
@dataclass(frozen=True)
class RuleWarning:
    # The rule's source name, such as "rule 2".
    rule: str
    code: WarningCode
    message: str


def _format_values(values: Collection[str]) -> str:
    listed_values = ", ".join(map(quote_value, islice(values, MAX_LISTED_VALUES)))
    omitted_count = len(values) - MAX_LISTED_VALUES
    return f"{listed_values} and {omitted_count} more" if omitted_count > 0 else listed_values


class NovaInventory:
    """An index of the Nova metadata of `domains`. Each dict[str, None] is an ordered set."""

    def __init__(self, domains: Sequence[DomainConfig]) -> None:
        self.display_names: dict[str, str] = {}
        self.project_ids_by_name: dict[str, dict[str, None]] = defaultdict(dict)
        # Domain names, keyed by project ID and then by recorded project name.
        self.domains_by_project: dict[str, dict[str, dict[str, None]]] = {}
        self.flavor_names: set[str] = set()
        self.flavor_names_by_id: dict[str, str] = {}
        self.domains_without_project: dict[str, None] = {}
        self.domains_without_flavor_id: dict[str, None] = {}
        self.domains_without_properties: dict[str, None] = {}
        self.has_instances = False
        for domain in domains:
            self._add_domain(domain)

    def _add_domain(self, domain: DomainConfig) -> None:
        if (instance := domain.nova) is None:
            return
        self.has_instances = True
        if instance.name:
            self.display_names[instance.name] = domain.name
        if not domain.project:
            self.domains_without_project[domain.name] = None
        else:
            project_name, project_id = instance.project_name or "", instance.project_id or ""
            self.project_ids_by_name[project_name][project_id] = None
            domains_by_project_name = self.domains_by_project.setdefault(project_id, {})
            domains_by_project_name.setdefault(project_name, {})[domain.name] = None
        if instance.flavor_name:
            self.flavor_names.add(instance.flavor_name)
            if instance.flavor_id:
                self.flavor_names_by_id[instance.flavor_id] = instance.flavor_name
            else:
                self.domains_without_flavor_id[domain.name] = None
        if instance.extra_specs is None or instance.image_properties is None:
            self.domains_without_properties[domain.name] = None


def _check_tenant_control(rule: Rule) -> Iterator[tuple[WarningCode, str]]:
    if not rule.trust_tenant:
        if selector := find_tenant_selector(rule.selectors):
            yield (
                WarningCode.TENANT_SELECTOR,
                f"the tenant controls `{selector}`, and so can avoid this rule; select by `project`"
                " or `extra_specs` instead, or accept that with trust_tenant = true",
            )
    elif weakening := rule.describe_tenant_weakening(ignore_scoped=True):
        yield (
            WarningCode.ANY_TENANT,
            f"{weakening}, in any project; add `project` to limit that to the trusted projects",
        )


class RuleLinter:
    """Checks the rules of `config` against the `domains` of one host, in linear time."""

    def __init__(self, config: Config, domains: Sequence[DomainConfig]) -> None:
        self._rules = config.rules
        self._inventory = NovaInventory(domains)
        self._rule_index = rule_index = config.rule_index
        self._matched_mask = 0
        self._used_values: dict[str, set[str]] = defaultdict(set)
        for domain in domains:
            self._matched_mask |= rule_index.match_rules(domain)
            for selector, values in rule_index.find_values(domain).items():
                self._used_values[selector].update(values)
        # Maps each value of the selector `name` to a domain whose Nova display name it matches.
        self._display_name_matches = {
            value: domain_name
            for display_name, domain_name in self._inventory.display_names.items()
            for value in rule_index.find_name_values("name", display_name)
        }

    def find_warnings(self) -> list[RuleWarning]:
        matched_sources = {
            rule.layer.source for rule in self._rule_index.list_rules(self._matched_mask)
        }
        return [
            RuleWarning(rule.layer.source, code, message)
            for rule in self._rules
            for warnings in (
                self._check_matches(rule, is_matched=rule.layer.source in matched_sources),
                self._check_exclusions(rule),
                self._check_nova_selectors(rule),
                _check_tenant_control(rule),
            )
            for code, message in warnings
        ]

    def _describe_unused_values(self, selectors: Selectors) -> str:
        unused_values = {
            selector: [value for value in values if value not in self._used_values[selector]]
            for selector, values in selectors.items()
        }
        return "; ".join(
            f"no domain has the {selector} {_format_values(values)}"
            for selector, values in unused_values.items()
            if values
        )

    def _check_exclusions(self, rule: Rule) -> Iterator[tuple[WarningCode, str]]:
        for exclusion in rule.exclusions:
            if causes := self._describe_unused_values(exclusion):
                yield WarningCode.UNUSED_EXCLUSION, f"exclude: {causes}"

    def _check_matches(self, rule: Rule, *, is_matched: bool) -> Iterator[tuple[WarningCode, str]]:
        causes = self._describe_unused_values(rule.selectors)
        if not is_matched:
            cause = causes or (
                f"no single domain matches the selectors {' and '.join(rule.selectors)}"
                + (" without matching `exclude`" if rule.exclusions else "")
            )
            yield WarningCode.NO_MATCH, f"matches no domain: {cause}"
        elif causes:
            yield WarningCode.UNUSED_VALUES, causes
        if display_name_value := next(
            (
                name_value
                for name_value in rule.selectors.get("name", ())
                if name_value in self._display_name_matches
                and name_value not in self._used_values["name"]
            ),
            None,
        ):
            yield (
                WarningCode.DISPLAY_NAME,
                f"the name {quote_value(display_name_value)} matches only Nova's display name of"
                f" {quote_value(self._display_name_matches[display_name_value])}; the selector"
                " `name` matches libvirt's domain name, so use `uuid` or `instance_name`",
            )

    def _check_nova_selectors(self, rule: Rule) -> Iterator[tuple[WarningCode, str]]:
        projects, flavors = rule.selectors.get("project", ()), rule.selectors.get("flavor", ())
        selector_kinds = [
            get_selector_kind(selector)
            for selectors in (rule.selectors, *rule.exclusions)
            for selector in selectors
        ]
        if not self._inventory.has_instances:
            if kind := next(filter(NOVA_SELECTORS.__contains__, selector_kinds), None):
                yield (
                    WarningCode.NO_NOVA_METADATA,
                    f"the selector `{kind}` requires Nova metadata, and no domain has any",
                )
            return
        kind = next(filter(PROPERTY_SELECTORS.__contains__, selector_kinds), None)
        if kind and self._inventory.domains_without_properties:
            yield (
                WarningCode.NO_PROPERTIES,
                f"the selector `{kind}` cannot match"
                f" {_format_values(self._inventory.domains_without_properties)}: only XML written"
                " by Nova 32 (2025.2) or later has extra specs and image properties; add a rule"
                " with `flavor` or `uuid`",
            )
        yield from self._check_project_names(projects)
        if projects and self._inventory.domains_without_project:
            yield (
                WarningCode.NO_PROJECT,
                "the selector `project` cannot match"
                f" {_format_values(self._inventory.domains_without_project)}: the Nova metadata"
                " has no project; use `uuid`",
            )
        listed_flavors = set(flavors)
        flavor_ids = [
            value
            for value in flavors
            if value not in self._inventory.flavor_names
            and self._inventory.flavor_names_by_id.get(value) not in listed_flavors
        ]
        if flavor_ids and self._inventory.domains_without_flavor_id:
            yield (
                WarningCode.NO_FLAVOR_ID,
                f"a flavor ID such as {quote_value(flavor_ids[0])} cannot match"
                f" {_format_values(self._inventory.domains_without_flavor_id)}: only XML written"
                " by Nova 32 (2025.2) or later has flavor IDs; also list the flavor's name",
            )

    def _check_project_names(self, projects: Sequence[str]) -> Iterator[tuple[WarningCode, str]]:
        selector_values = dict.fromkeys(projects)
        project_names: list[str] = []
        project_ids: dict[str, None] = {}
        for value in selector_values:
            if known_ids := self._inventory.project_ids_by_name.get(value):
                unlisted_ids = [
                    project_id for project_id in known_ids if project_id not in selector_values
                ]
                project_ids.update(dict.fromkeys(unlisted_ids))
                project_names += [value] if unlisted_ids else []
            elif (
                value not in self._inventory.domains_by_project
                and not PROJECT_ID_PATTERN.fullmatch(value)
            ):
                project_names.append(value)
        if project_names:
            replacement = (
                f"the ID {_format_values(project_ids)}" if project_ids else "the project's ID"
            )
            yield (
                WarningCode.PROJECT_NAME,
                f"selects the project {_format_values(project_names)} by name, which Nova records"
                " only when it creates an instance, and which can be stale or 'N/A';"
                f" use {replacement}",
            )
        for project_id in project_ids:
            for project_name, domain_names in self._inventory.domains_by_project[
                project_id
            ].items():
                if project_name not in selector_values:
                    yield (
                        WarningCode.STALE_PROJECT_NAME,
                        f"does not match {_format_values(domain_names)} of the project"
                        f" {quote_value(project_id)},"
                        f" whose name in that metadata is {quote_value(project_name)}",
                    )
