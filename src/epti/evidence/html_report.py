"""Render a report as one HTML file, without scripts or external resources."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from importlib.resources import files
from itertools import groupby

from lxml import etree
from lxml.builder import ElementMaker

from .. import __version__
from ..core.caveats import explain_caveat
from ..core.domain_xml import Element, format_domain_name
from ..core.output import escape_unprintable
from ..status.report import HAZARDS, NOT_COVERED
from .history import Category, format_time
from .report import GuestReport, Report, format_duration
from .timeline import Interval

CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# The number of columns in a timeline's bar.
BAR_COLUMNS = 200
DEFINITIONS = {
    Category.EXPOSED: "The guest was vulnerable, and not protected.",
    Category.UNOBSERVED: (
        "No history shows the state. The guest may have been shut off, not yet created, or on a"
        " host that did not record it."
    ),
    Category.PROTECTED: "EPTI enforced protection.",
    Category.NOT_NEEDED: "The hazard did not apply, or protection was the guest's own task.",
    Category.NO_USER_CODE: "No process had run yet, or the policy had paused the guest.",
}

_element_maker = ElementMaker()


def _build_element(tag: str, *children: str | Element, **attributes: str) -> Element:
    """Return an element. Text in `children` is escaped. `class_` sets the attribute `class`."""
    element: Element = _element_maker(
        tag,
        {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()},
        *(escape_unprintable(child) if isinstance(child, str) else child for child in children),
    )
    return element


def _build_table(header: Sequence[str], rows: Iterable[Sequence[str | Element]]) -> Element:
    header_row = _build_element("tr", *(_build_element("th", title) for title in header))
    body_rows = (
        _build_element("tr", *(_build_element("td", cell) for cell in row)) for row in rows
    )
    table = _build_element(
        "table", _build_element("thead", header_row), _build_element("tbody", *body_rows)
    )
    return _build_element("div", table, class_="scroll", tabindex="0")


def _build_label(category: Category) -> Element:
    return _build_element("span", category, class_=f"label {category}")


def _build_bar(timeline: Sequence[Interval]) -> Element:
    """Return a bar in which each column has the least favorable category of its time."""
    since_ms, period_ms = timeline[0].start_ms, timeline[-1].end_ms - timeline[0].start_ms
    columns = [Category.NO_USER_CODE] * BAR_COLUMNS
    priorities = list(Category)
    for interval in timeline:
        first_index = (interval.start_ms - since_ms) * BAR_COLUMNS // period_ms
        end_index = -((since_ms - interval.end_ms) * BAR_COLUMNS // period_ms)
        for index in range(first_index, end_index):
            columns[index] = min(columns[index], interval.category, key=priorities.index)
    segments = (
        _build_element("i", class_=category, style=f"flex:{len(list(group))}")
        for category, group in groupby(columns)
    )
    return _build_element("div", *segments, class_="bar", aria_hidden="true")


def _format_time(time_ms: int) -> str:
    return format_time(time_ms).replace("T", " ").removesuffix("Z").removesuffix(".000")


def _format_name(guest: GuestReport) -> str:
    return format_domain_name(guest.context.name, guest.context.instance_name)


def _build_interval_row(report: Report, interval: Interval) -> list[str | Element]:
    host_index = report.get_host_index(interval)
    return [
        _format_time(interval.start_ms),
        _format_time(interval.end_ms),
        format_duration(interval.end_ms - interval.start_ms),
        _build_label(interval.category),
        interval.state or "",
        "" if interval.reason == "none" else interval.reason,
        f"{interval.context.host} [{host_index}]" if interval.context else "",
        *(
            [_build_element("span", ", ".join(interval.caveats), class_="caveats")]
            if report.caveats
            else []
        ),
    ]


def _build_guest_section(report: Report, guest: GuestReport, index: int) -> Element:
    children = [_build_element("h2", _format_name(guest)), _build_element("p", guest.context.uuid)]
    header = ["From (UTC)", "To (UTC)", "Duration", "Category", "State", "Reason", "Host"]
    if report.caveats:
        header.append("Caveats")
    for hazard, timeline in guest.timelines.items():
        rows = (_build_interval_row(report, interval) for interval in timeline)
        children += [
            _build_element("h3", HAZARDS[hazard]),
            _build_bar(timeline),
            _build_table(header, rows),
        ]
    return _build_element("section", *children, id=f"guest-{index}")


def _build_summary(report: Report) -> Element:
    rows: list[list[str | Element]] = []
    for index, guest in enumerate(report.guests):
        for hazard in guest.timelines:
            link = _build_element("a", _format_name(guest), href=f"#guest-{index}")
            durations = guest.sum_durations(hazard)
            cells: list[str | Element] = list(map(format_duration, durations.values()))
            if durations[Category.EXPOSED]:
                cells[0] = _build_element("strong", cells[0])
            if report.caveats:
                cells.append(_build_element("span", guest.format_caveats(hazard), class_="caveats"))
            rows.append([link, HAZARDS[hazard], *cells])
    return _build_table(
        ("Guest", "Hazard", *Category, *(["Caveats"] if report.caveats else [])), rows
    )


def _build_body(report: Report, title: str) -> Element:
    query = report.query
    project = " ".join(filter(None, reversed(report.project)))
    facts = [
        f"Period: {_format_time(query.since_ms)} to {_format_time(query.until_ms)} UTC",
        *([f"Project: {project}"] if project else []),
        f"Histories read: {report.source_count - len(report.errors)} of {report.source_count}",
        f"Created: {_format_time(report.created_ms)} UTC, by epti {__version__}",
        f"Not covered: {'; '.join(NOT_COVERED)}",
    ]
    children = [
        _build_element("h1", title),
        _build_element("ul", *(_build_element("li", fact) for fact in facts)),
    ]
    if report.errors:
        warning = "These hosts could not be read, so guests and exposures may be missing."
        children += [
            _build_element("p", _build_element("strong", warning)),
            _build_table(("Host", "Error"), report.errors.items()),
        ]
    host_rows = (
        [f"{host} [{index}]", *(version or "unknown" for version in astuple(versions))]
        for (host, versions), index in report.host_indices.items()
    )
    definitions = (
        _build_element("li", _build_label(category), f": {text}")
        for category, text in DEFINITIONS.items()
    )
    caveat_definitions = (
        _build_element("li", _build_element("b", caveat), f": {explain_caveat(caveat)}")
        for caveat in report.caveats
    )
    children += [
        _build_element("h2", "Summary"),
        _build_summary(report),
        _build_element("ul", *definitions, *caveat_definitions),
        _build_element("h2", "Hosts and versions"),
        _build_table(("Host", "epti", "KVM modules", "QEMU", "Kernel"), host_rows),
        *(_build_guest_section(report, guest, index) for index, guest in enumerate(report.guests)),
    ]
    return _build_element("body", *children)


def render_html(report: Report) -> bytes:
    project_id, project_name = report.project
    subject = _format_name(report.guests[0]) if report.query.domain else project_name or project_id
    title = f"EPTI protection report: {subject}"
    head = _build_element(
        "head",
        _build_element("meta", charset="utf-8"),
        _build_element(
            "meta", http_equiv="Content-Security-Policy", content=CONTENT_SECURITY_POLICY
        ),
        _build_element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _build_element("title", title),
        _element_maker("style", files(__package__).joinpath("report.css").read_text()),
    )
    page = _build_element("html", head, _build_body(report, title), lang="en")
    return b"<!DOCTYPE html>\n" + etree.tostring(page, method="html", encoding="utf-8")
