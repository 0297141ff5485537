"""Resolve a domain's effective policy from all of its sources."""

from dataclasses import dataclass

from ..core.domain_xml import DomainConfig
from ..core.model import ExemptionMode, MdsMode, MeltdownMode, PassthroughMode
from ..core.serialization import json_keys
from . import metadata
from .config import Config
from .settings import EXEMPTIONS, MDS, MELTDOWN, PASSTHROUGH, SETTINGS, Layer, Setting

BUILT_IN_LAYER = Layer("built-in", {setting.key: setting.default for setting in SETTINGS})
MODULE_PARAMETER = "kvm_intel.epti"
MDS_PARAMETER = "kvm_intel.epti_mds"
EXEMPTIONS_PARAMETER = "kvm_intel.epti_exemptions"


@json_keys("value", "source", "overruled")
@dataclass(frozen=True)
class ResolvedSetting:
    value: str
    source: str
    # The value and source that the minimum overrode, such as "off from metadata".
    overruled: str | None = None

    def __str__(self) -> str:
        return f"{self.value} ({self.source})"


@json_keys(
    "meltdown", "mds", "smt", "passthrough", "needs_guest_iommu", "devices", "offload", "exemptions"
)
@dataclass(frozen=True)
class Policy:
    meltdown: ResolvedSetting
    mds: ResolvedSetting
    smt: ResolvedSetting
    passthrough: ResolvedSetting
    offload: ResolvedSetting
    exemptions: ResolvedSetting
    # `viommu` and `listed` are independent: the domain and the minimum can each set one.
    needs_guest_iommu: bool
    # The devices that may be assigned, or None if any device may be assigned.
    devices: tuple[str, ...] | None

    def get_settings(self) -> dict[str, ResolvedSetting]:
        return {setting.key: getattr(self, setting.key) for setting in SETTINGS}

    def get_values(self) -> dict[str, str]:
        return {key: setting.value for key, setting in self.get_settings().items()}


def resolve_policy(
    domain: DomainConfig,
    config: Config,
    meltdown_parameter: MeltdownMode | None,
    mds_parameter: MdsMode | None,
    metadata_override: Layer | None = None,
    *,
    exemptions_parameter: ExemptionMode | None = None,
) -> Policy:
    """Return the policy of `domain`. Each layer overrides the preceding layers.

    `config.minimum` replaces any weaker value. `metadata_override`, if given, is used instead of
    the domain's metadata, to evaluate a change.
    """
    layers = [
        BUILT_IN_LAYER,
        Layer(MODULE_PARAMETER, {MELTDOWN.key: meltdown_parameter} if meltdown_parameter else {}),
        Layer(MDS_PARAMETER, {MDS.key: mds_parameter} if mds_parameter else {}),
        Layer(
            EXEMPTIONS_PARAMETER,
            {EXEMPTIONS.key: exemptions_parameter} if exemptions_parameter else {},
        ),
        config.defaults,
        *config.rule_index.find_layers(domain),
        metadata_override or metadata.parse_domain_policy(domain),
    ]
    top_layers = {key: layer for layer in layers for key in layer.values}
    resolved_settings = {
        setting.key: _resolve_setting(setting, top_layers[setting.key], config.minimum)
        for setting in SETTINGS
    }

    device_layers = (top_layers[PASSTHROUGH.key], config.minimum)
    passthrough_modes = [layer.values.get(PASSTHROUGH.key) for layer in device_layers]
    device_sets = [
        set(layer.devices)
        for layer, mode in zip(device_layers, passthrough_modes, strict=True)
        if mode in (PassthroughMode.LISTED, PassthroughMode.DENY)
    ]
    return Policy(
        **resolved_settings,
        needs_guest_iommu=PassthroughMode.VIOMMU in passthrough_modes,
        devices=tuple(sorted(set.intersection(*device_sets))) if device_sets else None,
    )


def _resolve_setting(setting: Setting, top_layer: Layer, minimum_layer: Layer) -> ResolvedSetting:
    value = top_layer.values[setting.key]
    minimum_value = minimum_layer.values.get(setting.key, value)
    if setting.get_strength(minimum_value) > setting.get_strength(value):
        return ResolvedSetting(
            minimum_value, minimum_layer.source, f"{value} from {top_layer.source}"
        )
    # A module parameter applies only to guests that start after it is set. The minimum applies to
    # all guests.
    equals_minimum = minimum_layer.values.get(setting.key) == value
    if equals_minimum and top_layer.source in (
        MODULE_PARAMETER,
        MDS_PARAMETER,
        EXEMPTIONS_PARAMETER,
    ):
        return ResolvedSetting(value, minimum_layer.source)
    return ResolvedSetting(value, top_layer.source)
