"""Merge the spans of one guest and hazard, from any hosts, into a timeline without gaps."""

import heapq
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from ..core.caveats import select_hazard_caveats
from .history import Category, Context, Span, get_category

# The reason codes of time that no span covers.
NO_HISTORY = "no-history"
AFTER_STOP = "after-stop"

_PRIORITIES = {category: index for index, category in enumerate(Category)}


class Interval(NamedTuple):
    start_ms: int
    end_ms: int
    category: Category
    # The state and context are None if no span covers the interval.
    state: str | None
    reason: str
    context: Context | None
    # The elements of `context.caveats` that apply to the hazard.
    caveats: tuple[str, ...] = ()


def _get_end(span: Span) -> int:
    """Return the end of `span`. A single observation of an exposure counts as one millisecond."""
    is_exposed = get_category(span.state) is Category.EXPOSED
    return max(span.end_ms, span.start_ms + is_exposed)


def _can_merge(first: Interval, second: Interval) -> bool:
    """Return whether two intervals differ only in their times and in other hazards' caveats."""
    if first.context and second.context and first.context.caveats != second.context.caveats:
        first = first._replace(context=replace(first.context, caveats=second.context.caveats))
    return first[2:] == second[2:]


def build_timeline(spans: Iterable[Span], since_ms: int, until_ms: int) -> list[Interval]:
    """Return consecutive intervals from `since_ms` to `until_ms`.

    Where `spans` overlap, the least favorable category applies, and then the most severe caveat.
    """
    unstarted_spans = sorted(spans, key=lambda span: span.start_ms, reverse=True)
    stop_times = {_get_end(span) for span in unstarted_spans if span.is_stopped}
    boundaries = {since_ms, until_ms} | {
        time_ms
        for span in unstarted_spans
        for time_ms in (span.start_ms, _get_end(span))
        if since_ms < time_ms < until_ms
    }
    # The second element is unique, so that spans are not compared.
    started_spans: list[tuple[tuple[int, int], int, Span]] = []
    timeline: list[Interval] = []
    for start_ms, end_ms in pairwise(sorted(boundaries)):
        while unstarted_spans and unstarted_spans[-1].start_ms <= start_ms:
            span = unstarted_spans.pop()
            priority = _PRIORITIES[get_category(span.state)], -span.caveat_severity
            heapq.heappush(started_spans, (priority, len(unstarted_spans), span))
        while started_spans and _get_end(started_spans[0][2]) <= start_ms:
            heapq.heappop(started_spans)
        if started_spans:
            span = started_spans[0][2]
            category = get_category(span.state)
            caveats = select_hazard_caveats(span.context.caveats, span.hazard)
            interval = Interval(
                start_ms, end_ms, category, span.state, span.reason, span.context, caveats
            )
        else:
            reason = AFTER_STOP if start_ms in stop_times else NO_HISTORY
            interval = Interval(start_ms, end_ms, Category.UNOBSERVED, None, reason, None)
        if timeline and _can_merge(timeline[-1], interval):
            timeline[-1] = timeline[-1]._replace(end_ms=end_ms)
        else:
            timeline.append(interval)
    return timeline
