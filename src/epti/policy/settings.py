"""The policy settings, their allowed values, and the layer that one source contributes."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ..core.errors import EptiError
from ..core.model import ExemptionMode, MdsMode, MeltdownMode, OffloadMode, PassthroughMode
from ..core.serialization import json_keys

MAX_DEVICES = 1024

UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
PCI_ADDRESS_PATTERN = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[01][0-9a-f]\.[0-7]"
# The length of a device ID is bounded, so that MAX_DEVICES IDs fit in QEMU's policy file.
DEVICE_PATTERN = rf"{PCI_ADDRESS_PATTERN}|{UUID}|/dev/vhost-vdpa-[0-9]{{1,7}}"


class PolicyError(EptiError):
    """An invalid or unreadable policy. Callers must not fall back to a default."""

    def __init__(self, location: str, problem: str) -> None:
        super().__init__(f"{location}: {problem}")
        self.location = location
        self.problem = problem


class SmtMode(StrEnum):
    SHARE = "share"
    AUTO = "auto"
    ISOLATE = "isolate"


@dataclass(frozen=True)
class Setting:
    # The name in epti.toml and on the command line.
    key: str
    # The XML element and attribute in a domain's metadata.
    element: str
    attribute: str
    # The allowed values, ordered from the weakest to the strongest.
    values: tuple[str, ...]
    default: str

    def validate_value(self, value: object, location: str) -> str:
        if value not in self.values:
            raise build_choice_error(location, "value", value, self.values)
        return str(value)

    def get_strength(self, value: str) -> int:
        return self.values.index(value)


# `require` is stronger than `force`, which lets a guest that cannot be protected run exposed.
MELTDOWN = Setting(
    "meltdown",
    "meltdown",
    "mode",
    (MeltdownMode.OFF, MeltdownMode.AUTO, MeltdownMode.FORCE, MeltdownMode.REQUIRE),
    MeltdownMode.AUTO,
)
MDS = Setting("mds", "mds", "mode", tuple(MdsMode), MdsMode.AUTO)
SMT = Setting("smt", "mds", "smt", tuple(SmtMode), SmtMode.AUTO)
PASSTHROUGH = Setting(
    "passthrough", "passthrough", "mode", tuple(PassthroughMode), PassthroughMode.ALLOW
)
# `on` is the weaker value, because the guest then drops mitigations that EPTI does not replace.
OFFLOAD = Setting(
    "offload", "meltdown", "offload", (OffloadMode.ON, OffloadMode.OFF), OffloadMode.OFF
)
EXEMPTIONS = Setting(
    "exemptions",
    "meltdown",
    "exemptions",
    (ExemptionMode.ALLOW, ExemptionMode.DENY),
    ExemptionMode.DENY,
)
SETTINGS = (MELTDOWN, MDS, SMT, PASSTHROUGH, OFFLOAD, EXEMPTIONS)


@json_keys("source", "values", "devices")
@dataclass(frozen=True)
class Layer:
    """The settings from one source. An omitted setting is inherited from the lower layers."""

    source: str
    values: Mapping[str, str] = field(default_factory=dict)
    # The allowed devices, for passthrough=listed.
    devices: tuple[str, ...] = ()


def quote_value(value: object) -> str:
    """Return repr(`value`), truncated to 80 characters for an error message."""
    # reprlib bounds the depth of a container, where repr would raise RecursionError.
    text = reprlib.repr(value) if isinstance(value, list | dict) else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def build_choice_error(
    location: str, kind: str, value: object, choices: Iterable[str]
) -> PolicyError:
    valid_choices = ", ".join(choices)
    hint = f"expected one of {valid_choices}" if valid_choices else f"no {kind} is allowed here"
    return PolicyError(location, f"unknown {kind} {quote_value(value)}; {hint}")


def check_devices(mode: str | None, devices: Sequence[str], location: str) -> tuple[str, ...]:
    """Validate `devices` for the passthrough `mode`. Return them sorted and in lower case."""
    if devices and mode != PassthroughMode.LISTED:
        raise PolicyError(
            location,
            f"a device list requires passthrough=listed, but the mode is {mode or 'not set'}",
        )
    if not devices and mode == PassthroughMode.LISTED:
        raise PolicyError(
            location, "passthrough=listed requires at least one device; use 'deny' to allow none"
        )
    if len(devices) > MAX_DEVICES:
        raise PolicyError(location, f"{len(devices)} devices exceed the limit of {MAX_DEVICES}")
    for device in devices:
        if not re.fullmatch(DEVICE_PATTERN, device.lower()):
            raise PolicyError(
                location,
                f"{quote_value(device)} is not a PCI address such as 0000:03:00.1,"
                " the UUID of a mediated device, or /dev/vhost-vdpa-N",
            )
    return tuple(sorted({device.lower() for device in devices}))
