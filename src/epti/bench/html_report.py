"""Rendering of report.html, a self-contained page without scripts."""

from collections.abc import Iterator, Sequence

from lxml import html
from lxml.builder import E

from . import charts, costs, tables
from .analysis import SUITE_TITLES, Platform, Table
from .charts import Element
from .configs import CONFIGS, DEFAULT_CONFIGS
from .legend import CALIBRATION_NOTES, CONFIG_NOTES, MODEL_NOTICE, SUITE_NOTES
from .tables import TextTable
from .targets import Verdict

TITLE = "EPTI against KPTI"

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
p { max-width: 48rem }
h2 { border-bottom: 1px solid #bbb; margin-top: 3rem }
nav a { margin-right: 1rem }
svg { max-width: 100%; display: block }
/* The page is the only scroll container, so that the headers stick to the viewport. */
thead { position: sticky; top: 0; z-index: 1 }
th:first-child { position: sticky; left: 0; border-right: 1px solid #bbb }
tr { background: #fff } th { background: inherit }
table { margin: .5rem 0 1rem; border-spacing: 0; font-size: 13px;
        font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #e3e3e3; text-align: right;
         white-space: nowrap }
thead th { border-bottom-color: #888 }
th:first-child, .text { text-align: left }
tbody th { font-weight: normal }
tbody tr:hover { background: #f3f6f9 }
.note { white-space: normal; text-align: left; min-width: 16rem }
.mean, .mean th { font-weight: bold }
.met { color: #006b3c } .missed { color: #b3261e } .undecided { color: #7a5c00 }
.met, .missed, .undecided { font-weight: bold; text-align: left }
.notice { background: #fff6df; border-left: 4px solid #e69f00; padding: .5rem .8rem }
summary { cursor: pointer; color: #0b5394 }
pre { font-size: 12px; max-height: 30rem; overflow: auto }
"""

METHOD_NOTE = (
    "Overhead is the geometric mean of the time ratios to no mitigation, minus one. Each figure is"
    " the mean over separate boots of the guest, and ± gives its 95% interval. A target is met or"
    " missed only if its whole interval is on one side of the limit. Where the times do not"
    " decide, a target marked as counted is evaluated by the cost of the emulator's events alone."
)
BREAKDOWN_NOTE = (
    "In percentage points. Switches: VMFUNCs and CR3 writes. Stubs: the instructions of EPTI's"
    " trampolines. Exits: VM exits and all host execution. TLB: misses and invalidations. Rest:"
    " the guest's own instructions, including KPTI's, and noise."
)
LMBENCH_NOTE = (
    "Where LOOP_O is negative, lmbench has added that many microseconds to each iteration. Where"
    " CLOCK_RATE is set, divide its result by that value."
)
PAPER_NOTE = (
    "Hua et al. (USENIX ATC 2018) measured Linux 4.9 on a Core i7-7700, and printed two decimals."
    " The paper's EPTI value is that of its fastest mode. Its null I/O is compared with null-read,"
    " and each of its applications with the most similar row."
)


def _get_cell_attributes(text: str) -> dict[str, str]:
    if text in tuple(Verdict):
        return {"class": text}
    if ":" in text or text.endswith("."):
        return {"class": "note"}
    return {"class": "text"} if text[:1].isalpha() else {}


def _render_table(text_table: TextTable) -> Element:
    body = [
        E.tr(
            {"class": "mean"} if label in (tables.MEAN, tables.MEDIAN) else {},
            E.th(label, scope="row"),
            *(E.td(str(cell), _get_cell_attributes(str(cell))) for cell in cells),
        )
        for label, *cells in text_table.rows
    ]
    header = [
        E.th(name, {"class": "text"} if _get_cell_attributes(str(first_cell)) else {}, scope="col")
        for name, first_cell in zip(text_table.header, text_table.rows[0], strict=True)
    ]
    table: Element = E.table(E.thead(E.tr(*header)), E.tbody(*body))
    return table


def _render_collapsible_table(
    title: str, text_table: TextTable, *intro_elements: Element
) -> Iterator[Element]:
    if text_table.rows:
        yield E.details(E.summary(title), *intro_elements, _render_table(text_table))


def _render_suite(table: Table) -> Iterator[Element]:
    yield E.h4(f"Calibration {table.calibration}")
    yield E.p(CALIBRATION_NOTES[table.calibration])
    yield _render_table(tables.build_overhead_table(table))
    if not tables.get_compared_configs(table):
        return
    bars_by_row = {row: charts.build_bars(table, DEFAULT_CONFIGS[1:], row) for row in table.cells}
    title = f"{table.title}, {table.calibration}: overhead by row, scaled separately"
    yield E.details(E.summary("Chart"), charts.draw_chart(title, bars_by_row, shared_scale=False))
    yield from _render_collapsible_table("Times", tables.build_value_table(table))
    yield from _render_collapsible_table(
        "Overhead components", tables.build_breakdown_table(table), E.p(BREAKDOWN_NOTE)
    )
    yield from _render_collapsible_table("Events per operation", tables.build_event_table(table))


def _render_summary(platform: Platform) -> Iterator[Element]:
    yield charts.draw_summary_chart(platform)
    if (target_table := tables.build_target_table(platform)).rows:
        yield from (E.h3("Targets"), _render_table(target_table))

    compared_tables = [table for table in platform.tables if tables.get_compared_configs(table)]
    configs = [
        name
        for name in CONFIGS
        if any(
            name in tables.get_compared_configs(compared_table)
            for compared_table in compared_tables
        )
    ]
    mean_rows = [
        [
            table.title,
            table.calibration,
            *(
                tables.format_percent(table.compute_overhead(config_name))
                for config_name in configs
            ),
        ]
        for table in compared_tables
    ]
    if mean_rows:
        yield from (
            E.h3("All configurations"),
            _render_table(TextTable(["overhead", "", *configs], mean_rows)),
        )
    breakdown_rows = [
        [table.title, table.calibration, *row[1:]]
        for table in compared_tables
        for row in tables.build_breakdown_table(table).rows
        if row[0] == tables.MEAN
    ]
    header = ["", "", "", "overhead", *costs.COMPONENTS, costs.RESIDUAL]
    yield from _render_collapsible_table(
        "Overhead components", TextTable(header, breakdown_rows), E.p(BREAKDOWN_NOTE)
    )


def _render_paper_comparison(platform: Platform) -> Iterator[Element]:
    table_builders = {
        "lmbench": tables.build_paper_lmbench_table,
        "apps": tables.build_paper_application_table,
    }
    elements = [
        _render_table(text_table)
        for suite, build_table in table_builders.items()
        if (table := platform.get_table(suite, platform.calibrations[0]))
        and (text_table := build_table(table)).rows
    ]
    if elements:
        yield E.h3(f"Comparison with the paper, calibration {platform.calibrations[0]}")
        yield from (E.p(PAPER_NOTE), *elements)


def _render_platform(platform: Platform, platform_index: int) -> Iterator[Element]:
    yield E.h2(str(platform), id=f"platform-{platform_index}")
    boot_counts = {
        cell.boot_count
        for suite_table in platform.tables
        for row in suite_table.cells.values()
        for cell in row.values()
    }
    yield E.p(f"Boots per value: {', '.join(map(str, sorted(boot_counts)))}.")
    yield from _render_summary(platform)
    if platform_index == 0:
        yield from _render_paper_comparison(platform)
    for suite in dict.fromkeys(table.suite for table in platform.tables):
        yield E.h3(SUITE_TITLES.get(suite, suite))
        if suite in SUITE_NOTES:
            yield E.p(SUITE_NOTES[suite])
        for table in platform.tables:
            if table.suite == suite:
                yield from _render_suite(table)


def _render_reference(calibrations: Sequence[str], lmbench_output: str) -> Iterator[Element]:
    yield E.h2("Reference", id="reference")
    yield _render_table(TextTable(["configuration", ""], list(CONFIG_NOTES.items())))
    if calibrations:
        cost_rows = [
            [event, *(f"{costs.get_event_cycles(name, event):g}" for name in calibrations)]
            for event in costs.EVENT_CYCLES[calibrations[0]]
        ]
        yield _render_table(TextTable(["cycles at 3.6 GHz", *calibrations], cost_rows))
    if lmbench_output:
        yield E.details(E.summary("lmbench's raw output"), E.p(LMBENCH_NOTE), E.pre(lmbench_output))


def render_report(platforms: Sequence[Platform], lmbench_output: str) -> str:
    model_calibrations = [
        name
        for name in costs.EVENT_CYCLES
        if any(name in candidate_platform.calibrations for candidate_platform in platforms)
    ]
    is_modelled = any(
        name != costs.HARDWARE
        for candidate_platform in platforms
        for name in candidate_platform.calibrations
    )
    links = [
        E.a(str(platform), href=f"#platform-{index}") for index, platform in enumerate(platforms)
    ]
    document = E.html(
        {"lang": "en"},
        E.head(
            E.meta(charset="utf-8"),
            E.meta(name="viewport", content="width=device-width, initial-scale=1, minimum-scale=1"),
            E.title(TITLE),
            E.style(STYLE),
        ),
        E.body(
            E.h1(TITLE),
            *([E.p({"class": "notice"}, MODEL_NOTICE)] if is_modelled else []),
            E.p(METHOD_NOTE),
            E.nav(*links, E.a("Reference", href="#reference")),
            *(
                element
                for index, platform in enumerate(platforms)
                for element in _render_platform(platform, index)
            ),
            *_render_reference(model_calibrations, lmbench_output),
        ),
    )
    return str(html.tostring(document, encoding="unicode", doctype="<!DOCTYPE html>")) + "\n"
