"""Build the report of one project or guest from the histories of several hosts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .. import __version__
from ..core.caveats import explain_caveat, sort_caveats
from ..core.errors import AmbiguousDomainError, DomainNotFoundError, EptiError
from ..core.model import ExitStatus
from ..status.report import NOT_COVERED
from .history import Category, Context, Query, Span, Versions, format_time
from .timeline import Interval, build_timeline

MAX_LISTED_IDS = 10


@dataclass(frozen=True)
class Histories:
    """The spans that match a query, from all sources."""

    spans: Sequence[Span]
    source_count: int
    # The error message of each host that could not be read, by URI.
    errors: Mapping[str, str]


@dataclass(frozen=True)
class GuestReport:
    # The context of the guest's latest span.
    context: Context
    timelines: Mapping[str, Sequence[Interval]]

    def sum_durations(self, hazard: str) -> dict[Category, int]:
        """Return the milliseconds of `hazard` in each category."""
        durations = dict.fromkeys(Category, 0)
        for interval in self.timelines[hazard]:
            durations[interval.category] += interval.end_ms - interval.start_ms
        return durations

    def sum_caveat_durations(self, hazard: str) -> dict[str, int]:
        """Return the milliseconds of `hazard` under each caveat that occurred."""
        durations: dict[str, int] = defaultdict(int)
        for interval in self.timelines[hazard]:
            for caveat in interval.caveats:
                durations[caveat] += interval.end_ms - interval.start_ms
        return {caveat: durations[caveat] for caveat in sort_caveats(durations)}

    def format_caveats(self, hazard: str) -> str:
        return ", ".join(
            f"{caveat} for {format_duration(duration_ms)}"
            for caveat, duration_ms in self.sum_caveat_durations(hazard).items()
        )


@dataclass(frozen=True)
class Report:
    # The query, with the UUID and the project ID in place of any names.
    query: Query
    created_ms: int
    guests: Sequence[GuestReport]
    # The index of each combination of a host and its versions in which a guest was observed.
    host_indices: Mapping[tuple[str, Versions], int]
    source_count: int
    errors: Mapping[str, str]

    @property
    def project(self) -> tuple[str | None, str | None]:
        """The ID and name of the project of all guests."""
        context = self.guests[0].context
        return context.project_id, context.project_name

    @cached_property
    def caveats(self) -> list[str]:
        """The distinct caveats of all intervals."""
        return sort_caveats(
            caveat
            for guest in self.guests
            for timeline in guest.timelines.values()
            for interval in timeline
            for caveat in interval.caveats
        )

    def get_host_index(self, interval: Interval) -> int | None:
        context = interval.context
        return self.host_indices[context.host, context.versions] if context else None

    def get_exit_status(self) -> ExitStatus:
        categories = {
            interval.category
            for guest in self.guests
            for timeline in guest.timelines.values()
            for interval in timeline
        }
        if Category.EXPOSED in categories:
            return ExitStatus.EXPOSED
        is_incomplete = self.errors or Category.UNOBSERVED in categories
        return ExitStatus.UNKNOWN if is_incomplete else ExitStatus.SAFE


def _format_ids(ids: Iterable[str | None]) -> str:
    sorted_ids = sorted(identifier or "none" for identifier in ids)
    suffix = ", ..." if len(sorted_ids) > MAX_LISTED_IDS else ""
    return ", ".join(sorted_ids[:MAX_LISTED_IDS]) + suffix


def _resolve_names(query: Query, contexts: set[Context]) -> Query:
    """Return `query` with IDs in place of names, given the `contexts` that match it."""
    if query.project is not None:
        project_ids = {context.project_id for context in contexts}
        if query.project not in project_ids and len(project_ids) > 1:
            raise EptiError(
                f"several projects have the name '{query.project}'; specify an ID:"
                f" {_format_ids(project_ids)}"
            )
        if query.project not in project_ids:
            query = replace(query, project=project_ids.pop())
        contexts = {context for context in contexts if context.project_id == query.project}
    if query.domain is None:
        return query
    for predicate in query.get_domain_predicates():
        uuids = {context.uuid for context in contexts if predicate(context)}
        if len(uuids) > 1:
            raise AmbiguousDomainError(
                f"several guests have the name '{query.domain}'; specify a UUID:"
                f" {_format_ids(uuids)}"
            )
        if uuids:
            return replace(query, domain=uuids.pop())
    return query


def _check_not_empty(query: Query, histories: Histories) -> None:
    if histories.spans:
        return
    subjects = [
        f"{kind} '{name}'"
        for kind, name in (("domain", query.domain), ("project", query.project))
        if name is not None
    ]
    errors = [f"\n{uri}: {error}" for uri, error in histories.errors.items()][:MAX_LISTED_IDS]
    raise (EptiError if errors else DomainNotFoundError)(
        f"found no history of {' in '.join(subjects)} from {format_time(query.since_ms)} to"
        f" {format_time(query.until_ms)}{''.join(errors)}"
    )


def _read_by_id(
    query: Query, read_histories: Callable[[Query], Histories]
) -> tuple[Query, Histories]:
    """Return `query` with IDs in place of names, and the spans of exactly those IDs."""
    histories = read_histories(query)
    _check_not_empty(query, histories)
    id_query = _resolve_names(query, {span.context for span in histories.spans})
    if id_query != query:
        # A guest or project that was renamed also has spans under its other names.
        histories = read_histories(id_query)
    spans = [
        span
        for span in histories.spans
        if id_query.domain in (None, span.context.uuid)
        and id_query.project in (None, span.context.project_id)
    ]
    histories = replace(histories, spans=spans)
    _check_not_empty(query, histories)
    return id_query, histories


def build_report(
    query: Query,
    hazards: Sequence[str],
    read_histories: Callable[[Query], Histories],
    created_ms: int,
) -> Report:
    """Return the report on `hazards` for `query`, which names a domain, a project, or both."""
    query, histories = _read_by_id(query, read_histories)
    project_ids = {span.context.project_id for span in histories.spans} - {None}
    if len(project_ids) > 1:
        raise EptiError(
            f"the guest {query.domain} was in several projects; select one with --project:"
            f" {_format_ids(project_ids)}"
        )
    spans_by_uuid: dict[str, list[Span]] = defaultdict(list)
    for span in histories.spans:
        spans_by_uuid[span.context.uuid].append(span)
    guests = [
        GuestReport(
            max(spans, key=lambda span: (span.end_ms, span.start_ms)).context,
            {
                hazard: build_timeline(
                    (span for span in spans if span.hazard == hazard),
                    query.since_ms,
                    query.until_ms,
                )
                for hazard in hazards
            },
        )
        for spans in spans_by_uuid.values()
    ]
    guests.sort(key=lambda guest: (guest.context.name, guest.context.uuid))
    hosts = sorted(
        {(span.context.host, span.context.versions) for span in histories.spans}, key=str
    )
    host_indices = {host: index for index, host in enumerate(hosts)}
    return Report(query, created_ms, guests, host_indices, histories.source_count, histories.errors)


def _serialize_hazard(report: Report, guest: GuestReport, hazard: str) -> dict[str, object]:
    durations = guest.sum_durations(hazard)
    return {
        "seconds": {category: duration_ms / 1000 for category, duration_ms in durations.items()},
        "caveat_seconds": {
            caveat: duration_ms / 1000
            for caveat, duration_ms in guest.sum_caveat_durations(hazard).items()
        },
        "intervals": [
            {
                "start": format_time(interval.start_ms),
                "end": format_time(interval.end_ms),
                "category": interval.category,
                "state": interval.state,
                "reason": interval.reason,
                "caveats": interval.caveats,
                "host_index": report.get_host_index(interval),
            }
            for interval in guest.timelines[hazard]
        ],
    }


def serialize_report(report: Report) -> dict[str, object]:
    project_id, project_name = report.project
    return {
        "version": __version__,
        "time": format_time(report.created_ms),
        "since": format_time(report.query.since_ms),
        "until": format_time(report.query.until_ms),
        "project_id": project_id,
        "project_name": project_name,
        "hosts": [{"name": name, "versions": versions} for name, versions in report.host_indices],
        "source_count": report.source_count,
        "unread": [{"uri": uri, "error": error} for uri, error in report.errors.items()],
        "domains": [
            {
                "uuid": guest.context.uuid,
                "name": guest.context.name,
                "instance_name": guest.context.instance_name,
                "hazards": {
                    hazard: _serialize_hazard(report, guest, hazard) for hazard in guest.timelines
                },
            }
            for guest in report.guests
        ],
        "caveats": {caveat: explain_caveat(caveat) for caveat in report.caveats},
        "not_covered": NOT_COVERED,
    }


def format_duration(duration_ms: int) -> str:
    """Return `duration_ms` in its two largest units. Only a duration of zero is "0"."""
    if duration_ms < 60_000:
        return f"{duration_ms / 1000:g} s" if duration_ms else "0"
    minutes, seconds = divmod(duration_ms // 1000, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"
