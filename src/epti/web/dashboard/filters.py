"""Jinja filters that format numbers, times and messages."""

import re
import shlex
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup, escape

from ...bench.tables import format_number
from ...core.output import escape_unprintable


def format_rate(rate: float) -> str:
    for unit_size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        # Above 0.9995 times `unit_size`, rounding to three digits would give 1000 of the smaller
        # unit.
        if rate >= unit_size * 0.9995:
            return f"{rate / unit_size:.3g}{suffix}"
    return f"{round(rate, 4):.3g}"


def format_duration(duration_seconds: float) -> str:
    for unit_seconds, unit_name in ((3600, "h"), (60, "min")):
        if duration_seconds >= unit_seconds:
            return f"{round(duration_seconds / unit_seconds, 1):g} {unit_name}"
    return f"{duration_seconds:.0f} s"


def format_timestamp(timestamp: float) -> Markup:
    """Return a <time> element in UTC, which live.js converts to the browser's time zone."""
    utc_datetime = datetime.fromtimestamp(timestamp, UTC)
    return Markup(
        '<time datetime="{0:%Y-%m-%dT%H:%M:%SZ}">{0:%Y-%m-%d %H:%M:%S} UTC</time>'
    ).format(utc_datetime)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_inline_code(text: str) -> Markup:
    """Escape `text`, and convert each span in backticks to a <code> element."""
    html = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(escape_unprintable(text))))
    # A browser would otherwise wrap the line after the hyphens of an option.
    return Markup(re.sub(r"(?<= )--?[a-z][a-z-]*", r'<span class="option">\g<0></span>', html))


def format_sentence(text: str) -> str:
    """Capitalize `text` unless it starts with an identifier, and end it with a period."""
    first_word = text.partition(" ")[0]
    should_capitalize = first_word.isalpha() and first_word not in ("libvirt", "epti")
    return (text[:1].upper() + text[1:] if should_capitalize else text).rstrip(".") + "."


def escape_output(value: object) -> object:
    """Escape the control characters in `value`, which could hide or reorder text on a page."""
    return (
        escape_unprintable(value)
        if isinstance(value, str) and not isinstance(value, Markup)
        else value
    )


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        format_rate,
        format_number,
        format_duration,
        format_timestamp,
        format_count,
        format_inline_code,
        format_sentence,
        shlex.quote,
    )
}
