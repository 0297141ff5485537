"""Explicit JSON keys for dataclasses, so that renaming or adding a field changes no output."""

from collections.abc import Callable, Mapping
from typing import Any

# Maps each class to its JSON keys, in output order, and each key to the attribute for its value.
_ATTRIBUTES: dict[type, dict[str, str]] = {}


def json_keys[Class: type](*keys: str, **attributes: str) -> Callable[[Class], Class]:
    """Declare the JSON `keys` of a dataclass. The keys are a stable public interface.

    `attributes` maps a key to its field or property, where the two names differ.
    """

    def register_class(cls: Class) -> Class:
        attributes_by_key = {key: attributes.get(key, key) for key in keys}
        properties = {name for name, value in vars(cls).items() if isinstance(value, property)}
        known_names = properties | vars(cls)["__dataclass_fields__"].keys()
        if unknown_fields := set(attributes_by_key.values()) - known_names:
            raise TypeError(f"{cls.__name__} has no field {', '.join(sorted(unknown_fields))}")
        _ATTRIBUTES[cls] = attributes_by_key
        return cls

    return register_class


def serialize_object(instance: object) -> dict[str, object]:
    """Return the JSON object of `instance`, one level deep, as the `default` of json.dumps."""
    if (attributes := _ATTRIBUTES.get(type(instance))) is None:
        raise TypeError(f"{type(instance).__name__} does not declare @json_keys")
    return {key: getattr(instance, attribute) for key, attribute in attributes.items()}


def deserialize_object[Instance](cls: type[Instance], members: Mapping[str, Any]) -> Instance:
    """Build an instance of `cls` from `members`. Raise TypeError for a missing or unknown key."""
    attributes = _ATTRIBUTES[cls]
    if unknown_keys := members.keys() - attributes.keys():
        raise TypeError(f"unknown key {min(unknown_keys)!r:.40}")
    return cls(**{attributes[key]: value for key, value in members.items()})
