"""The host's epti.toml: defaults, rules and a minimum."""

import os
import re
import stat
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from ..core.serialization import json_keys
from .rules import PROPERTY_SELECTORS, SELECTORS, Rule, RuleIndex, Selectors
from .settings import (
    PASSTHROUGH,
    SETTINGS,
    UUID,
    Layer,
    PolicyError,
    build_choice_error,
    check_devices,
    quote_value,
)
from .toml import MAX_BYTES, parse_toml

# Two writes within this interval can give a file the same timestamps.
TIMESTAMP_GRANULARITY_SECONDS = 2

SECTIONS = ("defaults", "rule", "minimum")
LAYER_KEYS = (*(setting.key for setting in SETTINGS), "devices")


@json_keys("defaults", "rules", "minimum")
@dataclass(frozen=True)
class Config:
    defaults: Layer = field(default_factory=lambda: Layer("defaults"))
    rules: Sequence[Rule] = ()
    minimum: Layer = field(default_factory=lambda: Layer("minimum"))

    @cached_property
    def rule_index(self) -> RuleIndex:
        return RuleIndex(self.rules)


EMPTY_CONFIG = Config()


@dataclass(frozen=True)
class _CacheEntry:
    # The file's device, inode, size and timestamps, or None if a write might not change them.
    version: tuple[int, ...] | None
    content: bytes
    result: Config | PolicyError


# The daemon and the dashboard load the file for each domain or poll, from several threads.
_cache: dict[Path, _CacheEntry] = {}
_cache_lock = threading.Lock()


def load_config(path: Path, *, optional: bool = False) -> Config:
    """Return the configuration at `path`, which is parsed again only if it has changed.

    If `optional` is true, a missing file gives EMPTY_CONFIG. A dangling symbolic link raises
    PolicyError.
    """
    try:
        with path.open("rb") as file, _cache_lock:
            cache_entry = _cache[path] = _refresh_entry(_cache.get(path), file, str(path))
    except OSError as error:
        if optional and isinstance(error, FileNotFoundError) and not path.is_symlink():
            return EMPTY_CONFIG
        raise PolicyError(str(path), str(error.strerror)) from error
    if isinstance(cache_entry.result, PolicyError):
        # Raising the cached exception instance would extend its traceback on each call.
        raise PolicyError(cache_entry.result.location, cache_entry.result.problem)
    return cache_entry.result


def _get_file_version(file: BinaryIO) -> tuple[int, ...] | None:
    file_status = os.fstat(file.fileno())
    is_recent = time.time() - file_status.st_ctime < TIMESTAMP_GRANULARITY_SECONDS
    if is_recent or not stat.S_ISREG(file_status.st_mode):
        return None
    return (
        file_status.st_dev,
        file_status.st_ino,
        file_status.st_size,
        file_status.st_mtime_ns,
        file_status.st_ctime_ns,
    )


def _refresh_entry(cache_entry: _CacheEntry | None, file: BinaryIO, path: str) -> _CacheEntry:
    version = _get_file_version(file)
    if cache_entry and version and version == cache_entry.version:
        return cache_entry
    content = file.read(MAX_BYTES + 1)
    if cache_entry and content == cache_entry.content:
        return _CacheEntry(version, content, cache_entry.result)
    try:
        return _CacheEntry(version, content, _parse_config(parse_toml(content, path), path))
    except PolicyError as error:
        return _CacheEntry(version, content, error)


def _parse_config(document: Mapping[str, Any], path: str) -> Config:
    _check_keys(document, SECTIONS, path)
    rule_tables = document.get("rule", [])
    if not isinstance(rule_tables, list):
        raise PolicyError(
            f"{path}: rule", "expected an array of tables: write [[rule]], in double brackets"
        )
    config = Config(
        _parse_layer(document.get("defaults", {}), "defaults", path),
        tuple(
            _parse_rule(table, f"rule {rule_number}", path)
            for rule_number, table in enumerate(rule_tables, 1)
        ),
        _parse_layer(document.get("minimum", {}), "minimum", path),
    )
    try:
        # Building the index checks the limits on globs and property keys.
        _ = config.rule_index
    except PolicyError as error:
        raise PolicyError(path, str(error)) from error
    return config


def _check_keys(table: object, allowed_keys: Sequence[str], location: str) -> None:
    if not isinstance(table, dict):
        raise PolicyError(
            location,
            f"expected a table with keys from {', '.join(allowed_keys)}, not {quote_value(table)}",
        )
    for key in table:
        if key not in allowed_keys:
            raise build_choice_error(location, "key", key, allowed_keys)


def _parse_layer(table: Any, source: str, path: str, other_keys: Sequence[str] = ()) -> Layer:
    location = f"{path}: {source}"
    _check_keys(table, (*other_keys, *LAYER_KEYS), location)
    setting_values = {
        setting.key: setting.validate_value(table[setting.key], f"{location}: {setting.key}")
        for setting in SETTINGS
        if setting.key in table
    }
    location = f"{location}: devices"
    devices = _parse_strings(table["devices"], location) if "devices" in table else []
    return Layer(
        source,
        setting_values,
        check_devices(setting_values.get(PASSTHROUGH.key), devices, location),
    )


def _parse_rule(table: Any, source: str, path: str) -> Rule:
    layer = _parse_layer(table, source, path, (*SELECTORS, "exclude", "trust_tenant"))
    location = f"{path}: {source}"
    selectors = _parse_selectors(table, location)
    if not layer.values:
        raise PolicyError(location, f"has no setting; add one of {', '.join(LAYER_KEYS)}")
    trust_tenant = table.get("trust_tenant", False)
    if not isinstance(trust_tenant, bool):
        raise PolicyError(
            f"{location}: trust_tenant", f"expected true or false, not {quote_value(trust_tenant)}"
        )
    exclusions = _parse_exclusions(table.get("exclude", []), f"{location}: exclude")
    rule = Rule(selectors, layer, exclusions, trust_tenant)
    if not trust_tenant and (weakening := rule.describe_tenant_weakening()):
        raise PolicyError(
            location,
            f"{weakening}; select by uuid, project, flavor or extra_specs instead, or accept that"
            " with trust_tenant = true",
        )
    return rule


def _parse_exclusions(value: object, location: str) -> tuple[Selectors, ...]:
    tables = value if isinstance(value, list) else [value]
    for table in tables:
        _check_keys(table, SELECTORS, location)
    return tuple(_parse_selectors(table, location) for table in tables)


def _parse_selectors(table: Any, location: str) -> Selectors:
    values_by_selector: dict[str, object] = {}
    for selector in filter(table.__contains__, SELECTORS):
        value = table[selector]
        if selector not in PROPERTY_SELECTORS:
            values_by_selector[selector] = value
        elif isinstance(value, dict) and value:
            values_by_selector |= {f"{selector}.{key}": value[key] for key in value}
        else:
            raise PolicyError(
                f"{location}: {selector}",
                f'expected a table such as {{ "KEY" = "VALUE" }}, not {quote_value(value)}',
            )
    if not values_by_selector:
        raise PolicyError(location, f"has no selector; add one of {', '.join(SELECTORS)}")
    selectors = {
        selector: tuple(_parse_strings(value, f"{location}: {selector:.80}"))
        for selector, value in values_by_selector.items()
    }
    if "uuid" in selectors:
        selectors["uuid"] = tuple(
            _parse_uuid(uuid_text, f"{location}: uuid") for uuid_text in selectors["uuid"]
        )
    return selectors


def _parse_uuid(uuid_text: str, location: str) -> str:
    if not re.fullmatch(UUID, uuid_text.lower()):
        raise PolicyError(
            location, f"{quote_value(uuid_text)} is not a UUID in the format of `virsh domuuid`"
        )
    return uuid_text.lower()


def _parse_strings(value: object, location: str) -> list[str]:
    strings: list[Any] = value if isinstance(value, list) else [value]
    if not strings or not all(isinstance(item, str) and item for item in strings):
        raise PolicyError(
            location, f"expected a string or a list of strings, not {quote_value(value)}"
        )
    return strings
