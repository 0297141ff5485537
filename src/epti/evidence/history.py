"""The types of a host's history, and their JSON format.

Every time is in milliseconds since the Unix epoch, and every interval excludes its end.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from sys import intern
from typing import Any, NamedTuple, Self

from ..core.caveats import get_severity
from ..core.domain_xml import DOMAIN_IDENTIFIER
from ..core.errors import EptiError
from ..core.model import State
from ..core.serialization import json_keys
from ..status.report import HAZARDS

# Incremented for a change that an older reader would misinterpret.
FORMAT_VERSION = 1
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)
# The last day that `datetime` can represent.
MAX_TIME_MS = (datetime(9999, 12, 31, tzinfo=UTC) - EPOCH) // MILLISECOND


def format_time(time_ms: int) -> str:
    timestamp = (EPOCH + time_ms * MILLISECOND).isoformat(timespec="milliseconds")
    return timestamp.replace("+00:00", "Z")


class Category(StrEnum):
    """The class of a state in a report. If two spans overlap, the earlier member applies."""

    EXPOSED = "exposed"
    UNOBSERVED = "unobserved"
    PROTECTED = "protected"
    NOT_NEEDED = "not-needed"
    NO_USER_CODE = "no-user-code"


_CATEGORIES_BY_STATE: dict[str, Category] = {
    State.EXPOSED: Category.EXPOSED,
    State.PROTECTED: Category.PROTECTED,
    State.PROTECTED_SLOW: Category.PROTECTED,
    State.NOT_NEEDED: Category.NOT_NEEDED,
    State.PENDING: Category.NO_USER_CODE,
    State.BLOCKED: Category.NO_USER_CODE,
}


def get_category(state: str) -> Category:
    """Return the category of `state`, which is UNOBSERVED if this version does not know it."""
    return _CATEGORIES_BY_STATE.get(state, Category.UNOBSERVED)


def is_safe(state: str) -> bool:
    return get_category(state) not in (Category.EXPOSED, Category.UNOBSERVED)


def _check_type[Value](value: Any, expected_type: type[Value]) -> Value:
    if type(value) is not expected_type:
        raise TypeError(f"expected {expected_type.__name__}, but got {value!r:.40}")
    return value


def _check_optional_text(value: Any) -> str | None:
    return None if value is None else _check_type(value, str)


def _check_time(value: Any) -> int:
    if not 0 <= _check_type(value, int) <= MAX_TIME_MS:
        raise ValueError(f"the time {value!r:.40} is out of range")
    return int(value)


CONTEXT_KEYS = ("uuid", "name", "host", "instance_name", "project_id", "project_name")
VERSION_KEYS = ("epti", "modules", "qemu", "kernel")


@json_keys(*VERSION_KEYS)
@dataclass(frozen=True)
class Versions:
    """The software under which a guest ran. An unknown version is None."""

    epti: str | None
    modules: str | None
    qemu: str | None
    kernel: str | None


@json_keys(*CONTEXT_KEYS, "versions", "caveats")
@dataclass(frozen=True)
class Context:
    """A guest's identity, host, software and caveats during a span."""

    uuid: str
    name: str
    host: str
    instance_name: str | None
    project_id: str | None
    project_name: str | None
    versions: Versions
    # The codes of `Caveat`.
    caveats: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, members: Mapping[str, Any]) -> Self:
        return cls(
            _check_type(members["uuid"], str),
            _check_type(members["name"], str),
            _check_type(members["host"], str),
            _check_optional_text(members["instance_name"]),
            _check_optional_text(members["project_id"]),
            _check_optional_text(members["project_name"]),
            Versions(*(_check_optional_text(members["versions"][key]) for key in VERSION_KEYS)),
            tuple(_check_type(code, str) for code in _check_type(members.get("caveats", []), list)),
        )


class Span(NamedTuple):
    """An interval in which the daemon observed one state of one hazard."""

    context: Context
    hazard: str
    start_ms: int
    end_ms: int
    state: str
    reason: str
    # Whether the daemon saw the domain stop after this span.
    is_stopped: bool = False

    @property
    def caveat_severity(self) -> int:
        """The rank of the most severe caveat, or 0 if there is none."""
        return max(map(get_severity, self.context.caveats), default=0)


@json_keys("since_ms", "until_ms", "domain", "project")
@dataclass(frozen=True)
class Query:
    """A period, and optionally a name or ID of a domain and of a project."""

    since_ms: int = 0
    until_ms: int = MAX_TIME_MS
    domain: str | None = None
    project: str | None = None

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        try:
            members = json.loads(content)
            return cls(
                _check_time(members["since_ms"]),
                _check_time(members["until_ms"]),
                _check_optional_text(members["domain"]),
                _check_optional_text(members["project"]),
            )
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise EptiError(f"the history query is malformed: {error!r}") from error

    def get_domain_predicates(self) -> list[Callable[[Context], bool]]:
        """Return the predicates that compare a context with `domain`, in order of precedence."""
        domain = self.domain or ""
        predicates: list[Callable[[Context], bool]] = [
            lambda context: context.uuid.replace("-", "") == domain.lower().replace("-", ""),
            lambda context: context.name == domain,
        ]
        # A tenant chooses the display name, so it must not match another guest's identifier.
        if not DOMAIN_IDENTIFIER.fullmatch(domain.lower()):
            predicates.append(lambda context: context.instance_name == domain)
        return predicates

    def matches_context(self, context: Context) -> bool:
        return (
            self.project is None or self.project in (context.project_id, context.project_name)
        ) and (
            self.domain is None or any(matches(context) for matches in self.get_domain_predicates())
        )


def serialize_spans(spans: Iterable[Span]) -> dict[str, object]:
    """Return the JSON object of `spans`, in which each distinct context appears once."""
    rows_by_context: dict[Context, list[tuple[object, ...]]] = {}
    for span in spans:
        rows_by_context.setdefault(span.context, []).append(span[1:])
    groups = [{"context": context, "spans": rows} for context, rows in rows_by_context.items()]
    return {"history_format": FORMAT_VERSION, "groups": groups}


def _parse_span(context: Context, row: Any) -> Span:
    hazard, start_ms, end_ms, state, reason, is_stopped = row
    # intern also rejects a value that is not a string.
    return Span(
        context,
        intern(hazard),
        _check_time(start_ms),
        _check_time(end_ms),
        intern(state),
        intern(reason),
        _check_type(is_stopped, bool),
    )


def parse_spans(content: bytes, query: Query, source_name: str) -> list[Span]:
    """Return the spans that match `query` in `content`, which is the output of `epti history`."""
    try:
        document = json.loads(content)
        if (version := document["history_format"]) != FORMAT_VERSION:
            raise ValueError(f"history_format is {version!r:.20}, expected {FORMAT_VERSION}")
        spans: list[Span] = []
        for group in document["groups"]:
            if query.matches_context(context := Context.from_json(group["context"])):
                spans += (_parse_span(context, row) for row in group["spans"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise EptiError(f"{source_name}: not the output of `epti history`: {cause}") from error
    return [
        span
        for span in spans
        if span.hazard in HAZARDS
        and span.start_ms < query.until_ms
        and span.end_ms >= query.since_ms
    ]
