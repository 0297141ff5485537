"""Text and JSON output."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from .serialization import serialize_object

if TYPE_CHECKING:
    from rich.console import Console

# Incremented when a JSON key is removed or changes its meaning, but not when one is added.
SCHEMA_VERSION = 1


@dataclass
class OutputState:
    """The `obj` of the root click context."""

    # Whether the latest JSON document has an `error`, so that no error document must follow it.
    has_reported_error: bool = False


def create_console(*, stderr: bool = False) -> "Console":
    """Return a console with markup disabled, because domain names are untrusted input."""
    # rich is imported lazily, because its import would take 20% of the run time of `epti status`.
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def escape_unprintable(text: object) -> str:
    """Return `text` as one line, with control characters escaped."""
    line = str(text)
    if line.isprintable():
        return line
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in line
    )


def apply_style(text: str, style: str | None) -> str:
    """Return `text` with the escape codes for `style`, which is a colour name or "bold"."""
    if not style or os.environ.get("NO_COLOR"):
        return text
    return click.style(text, bold=True) if style == "bold" else click.style(text, fg=style)


def print_line(text: object, style: str | None = None, *, stderr: bool = False) -> None:
    click.echo(apply_style(escape_unprintable(text), style), err=stderr)


def to_json(document: object) -> str:
    """Serialize `document`. Each dataclass in it must declare @json_keys."""
    return json.dumps(document, indent=2, default=serialize_object)


def add_schema_version(document: object) -> dict[str, object]:
    """Return the members of `document`, a mapping or a dataclass, and `schema_version`."""
    members = document if isinstance(document, Mapping) else serialize_object(document)
    return {"schema_version": SCHEMA_VERSION, **members}


def print_json(document: object) -> None:
    """Print `document` with `schema_version`. In a list, each element gets that key."""
    if isinstance(document, list):
        print(to_json(list(map(add_schema_version, document))))
        return
    members = add_schema_version(document)
    print(to_json(members))
    context = click.get_current_context(silent=True)
    if context and (output_state := context.find_object(OutputState)):
        output_state.has_reported_error = bool(members.get("error"))
