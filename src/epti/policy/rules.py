"""The rules of epti.toml, and an index that finds a domain's rules without a linear scan.

A set of rules is a bit mask. In the file's order, each rule has one bit for each of its exclusions,
followed by its own bit. The results of the selectors are intersected with `&`, and the highest set
bit is the rule that takes precedence.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..core.domain_xml import DomainConfig
from ..core.serialization import json_keys
from .globs import GlobIndex, is_glob
from .settings import SETTINGS, Layer, PolicyError

# Each key of these tables is a separate selector, such as "extra_specs.hw:cpu_policy".
PROPERTY_SELECTORS = ("extra_specs", "image_properties")
NOVA_SELECTORS = ("project", "flavor", "instance_name", *PROPERTY_SELECTORS)
SELECTORS = ("uuid", "name", *NOVA_SELECTORS)
GLOB_SELECTORS = ("name", "instance_name")
# A tenant can set these to any value.
TENANT_SELECTORS = ("instance_name", "image_properties")

# Each distinct key costs one mask operation per domain.
MAX_PROPERTY_KEYS = 256

# Matches a domain if, for every selector, at least one value matches.
type Selectors = Mapping[str, tuple[str, ...]]


def get_selector_kind(selector: str) -> str:
    """Return the element of SELECTORS for `selector`, which may end with a property's key."""
    return selector.partition(".")[0]


def find_tenant_selector(selectors: Selectors) -> str | None:
    """Return the first kind of selector in `selectors` whose value a tenant controls, or None."""
    return next(filter(TENANT_SELECTORS.__contains__, map(get_selector_kind, selectors)), None)


@json_keys("selectors", "layer", "exclude", "trust_tenant", exclude="exclusions")
@dataclass(frozen=True)
class Rule:
    """Applies `layer` to a domain that matches `selectors` and none of `exclusions`."""

    selectors: Selectors
    layer: Layer
    exclusions: Sequence[Selectors] = ()
    # Whether the operator accepts that a tenant can obtain a weaker policy through this rule.
    trust_tenant: bool = False

    def describe_tenant_weakening(self, *, ignore_scoped: bool = False) -> str | None:
        """Return how a tenant could obtain a weaker policy by matching this rule, or None.

        If `ignore_scoped` is true, ignore selectors that are limited to listed projects or UUIDs.
        """

        def find_selector(selectors: Selectors) -> str | None:
            is_scoped = any(
                key in selectors or key in self.selectors for key in ("project", "uuid")
            )
            return None if ignore_scoped and is_scoped else find_tenant_selector(selectors)

        for exclusion in self.exclusions:
            if selector := find_selector(exclusion):
                return f"a tenant controls `{selector}` in `exclude`, and so can leave this rule"
        if selector := find_selector(self.selectors):
            for setting in SETTINGS:
                # Only the strongest value cannot be weaker than the value that it overrides.
                value = self.layer.values.get(setting.key, setting.values[-1])
                if value != setting.values[-1]:
                    return (
                        f"a tenant controls `{selector}`, and so can replace a stronger mode with"
                        f" {setting.key}={value}"
                    )
        return None


class RuleIndex:
    def __init__(self, rules: Sequence[Rule]) -> None:
        """Raise PolicyError if `rules` exceed MAX_PROPERTY_KEYS or a limit of GlobIndex."""
        selectors_by_bit: list[Selectors] = []
        self._rules_by_bit: dict[int, Rule] = {}
        for rule in rules:
            selectors_by_bit += (*rule.exclusions, rule.selectors)
            self._rules_by_bit[len(selectors_by_bit) - 1] = rule
        self._bit_count = len(selectors_by_bit)
        # Bit indexes, keyed by selector and then by selector value.
        self._bit_indexes: dict[str, dict[str, list[int]]] = {
            selector: {} for selector in GLOB_SELECTORS
        }
        bit_indexes_by_selector = defaultdict(list)
        for bit_index, selectors in enumerate(selectors_by_bit):
            for selector, values in selectors.items():
                bit_indexes_by_selector[selector].append(bit_index)
                for value in values:
                    self._bit_indexes.setdefault(selector, {}).setdefault(value, []).append(
                        bit_index
                    )
        if (key_count := len(self._bit_indexes.keys() - SELECTORS)) > MAX_PROPERTY_KEYS:
            raise PolicyError(
                "rule",
                f"{key_count} distinct keys in {' and '.join(PROPERTY_SELECTORS)} exceed the limit"
                f" of {MAX_PROPERTY_KEYS}",
            )
        self._glob_indexes = {
            selector: GlobIndex(filter(is_glob, self._bit_indexes[selector]), f"rule: {selector}")
            for selector in GLOB_SELECTORS
        }
        # Computed lazily: masks for all values would need O(value count * rule count) memory.
        self._value_masks: dict[tuple[str, str], int] = {}
        self._full_mask = (1 << self._bit_count) - 1
        self._omitted_masks = {
            selector: self._full_mask ^ self._build_mask(bit_indexes)
            for selector, bit_indexes in bit_indexes_by_selector.items()
        }
        self._rule_mask = self._build_mask(self._rules_by_bit)
        self._exclusion_mask = self._full_mask ^ self._rule_mask
        self._setting_masks = [
            self._build_mask(
                bit_index
                for bit_index, rule in self._rules_by_bit.items()
                if setting.key in rule.layer.values
            )
            for setting in SETTINGS
        ]

    def _build_mask(self, bit_indexes: Iterable[int]) -> int:
        mask_bytes = bytearray(self._bit_count // 8 + 1)
        for index in bit_indexes:
            mask_bytes[index // 8] |= 1 << index % 8
        return int.from_bytes(mask_bytes, "little")

    def _get_value_mask(self, selector: str, value: str) -> int:
        if (selector, value) not in self._value_masks:
            self._value_masks[selector, value] = self._build_mask(
                self._bit_indexes[selector][value]
            )
        return self._value_masks[selector, value]

    def find_name_values(self, selector: str, name: str) -> list[str]:
        """Return the values of `selector`, one of GLOB_SELECTORS, that match `name`."""
        is_listed = name in self._bit_indexes[selector] and not is_glob(name)
        return [*([name] if is_listed else []), *self._glob_indexes[selector].find_matches(name)]

    def find_values(self, domain: DomainConfig) -> dict[str, list[str]]:
        """Return, for each selector in use, its values in any rule that match `domain`."""
        domain_values = _get_domain_values(domain)
        return {
            selector: [
                match
                for value in domain_values.get(selector, ())
                for match in self._find_matches(selector, value)
            ]
            for selector in self._omitted_masks
        }

    def _find_matches(self, selector: str, value: str) -> list[str]:
        if selector in GLOB_SELECTORS:
            return self.find_name_values(selector, value)
        return [value] if value in self._bit_indexes[selector] else []

    def match_rules(self, domain: DomainConfig) -> int:
        """Return the mask of the rules that match `domain` and do not exclude it."""
        matched_mask = self._full_mask
        for selector, values in self.find_values(domain).items():
            selector_mask = self._omitted_masks[selector]
            for value in values:
                selector_mask |= self._get_value_mask(selector, value)
            matched_mask &= selector_mask
        # The sum carries from a rule's exclusion bits into its own bit if any of them matched.
        excluded_mask = (matched_mask & self._exclusion_mask) + self._exclusion_mask
        return matched_mask & self._rule_mask & ~excluded_mask

    def list_rules(self, mask: int) -> list[Rule]:
        """Return the rules in `mask`, in the file's order."""
        digits = f"{mask:0{self._bit_count}b}"[::-1]
        return [rule for bit_index, rule in self._rules_by_bit.items() if digits[bit_index] == "1"]

    def find_layers(self, domain: DomainConfig) -> list[Layer]:
        """Return, in the file's order, the layer of the last matching rule for each setting."""
        matched_mask = self.match_rules(domain)
        bit_lengths = {
            (matched_mask & setting_mask).bit_length() for setting_mask in self._setting_masks
        }
        return [
            self._rules_by_bit[bit_length - 1].layer
            for bit_length in sorted(bit_lengths)
            if bit_length
        ]


def _get_domain_values(domain: DomainConfig) -> Selectors:
    """Return the values that `domain` has for each selector."""
    uuid, name = domain.rule_identity
    values = {"uuid": (uuid,), "name": (name,), "project": domain.project, "flavor": domain.flavor}
    if instance := domain.nova:
        values["instance_name"] = (instance.name,) if instance.name else ()
        for kind in PROPERTY_SELECTORS:
            properties = getattr(instance, kind) or {}
            values |= {f"{kind}.{key}": (value,) for key, value in properties.items()}
    return values
