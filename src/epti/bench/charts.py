"""SVG bar charts in which the components of each overhead are stacked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lxml import etree
from lxml.builder import E

from . import costs, tables
from .analysis import Platform, Table
from .configs import CONFIGS, DEFAULT_CONFIGS
from .stats import Estimate
from .targets import TARGET_SUITES

Element = etree._Element

TOTAL = "overhead"
# The Okabe-Ito palette, which is distinguishable with colour blindness.
COLOURS = {
    **dict(
        zip(costs.COMPONENTS, ("#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#cc79a7"), strict=True)
    ),
    costs.RESIDUAL: "#b0b0b0",
    TOTAL: "#0072b2",
}
FOREGROUND_COLOUR = "#222"

WIDTH = 680
LABEL_WIDTH = 260
MAX_BAR_WIDTH = 300
LINE_HEIGHT = 17
PADDING = 8


@dataclass(frozen=True)
class Bar:
    label: str
    overhead: Estimate
    components: Mapping[str, float]


def build_bars(table: Table, configs: Sequence[str], row: str | None = None) -> list[Bar]:
    return [
        Bar(
            CONFIGS[config_name].title,
            overhead,
            table.compute_breakdown(config_name, row) or {TOTAL: overhead.value},
        )
        for config_name in configs
        if (overhead := table.compute_overhead(config_name, row))
    ]


def _create_element(tag: str, *children: str | Element, **attributes: float | str) -> Element:
    formatted_attributes = {
        name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
        for name, value in attributes.items()
    }
    element: Element = E(tag, *children, formatted_attributes)
    return element


def _draw_bar(bar: Bar, y: float, pixels_per_unit: float) -> Iterator[Element]:
    """Yield `bar`'s elements. Positive components are scaled to add up to the net overhead."""
    yield _create_element("text", bar.label, x=LABEL_WIDTH - 6, y=y + 11, text_anchor="end")
    positive_components = {
        component: fraction for component, fraction in bar.components.items() if fraction > 0
    }
    bar_width, x = max(bar.overhead.value, 0) * pixels_per_unit, float(LABEL_WIDTH)
    for component, fraction in positive_components.items():
        width = bar_width * fraction / sum(positive_components.values())
        if width >= 0.1:
            tooltip = E("title", f"{component}: {fraction:.2%}")
            yield _create_element(
                "rect", tooltip, x=x, y=y + 1, width=width, height=13, fill=COLOURS[component]
            )
        x += width
    error_bar_width = min(
        (bar.overhead.ci95 or 0) * pixels_per_unit, MAX_BAR_WIDTH + LABEL_WIDTH + PADDING - x
    )
    if error_bar_width > 1:
        error_bar_start = max(x - error_bar_width, LABEL_WIDTH)
        yield _create_element(
            "line",
            x1=error_bar_start,
            x2=x + error_bar_width,
            y1=y + 7.5,
            y2=y + 7.5,
            stroke=FOREGROUND_COLOUR,
        )
    yield _create_element(
        "text", tables.format_percent(bar.overhead), x=x + error_bar_width + 5, y=y + 11
    )


def draw_chart(
    title: str, groups: Mapping[str, Sequence[Bar]], *, shared_scale: bool = True
) -> Element:
    """Return the SVG element. If `shared_scale` is false, scale each group separately."""
    all_bars = [bar for group in groups.values() for bar in group]
    elements = [_create_element("text", title, x=PADDING, y=LINE_HEIGHT, font_weight="bold")]
    y = LINE_HEIGHT + PADDING
    for group_name, group in groups.items():
        if not group:
            continue
        max_overhead = max(bar.overhead.value for bar in (all_bars if shared_scale else group))
        elements.append(
            _create_element("text", group_name, x=PADDING, y=y + 11, font_weight="bold")
        )
        for bar in group:
            elements += _draw_bar(bar, y, MAX_BAR_WIDTH / max_overhead if max_overhead > 0 else 0)
            y += LINE_HEIGHT
        y += PADDING

    x = LABEL_WIDTH
    for component in COLOURS:
        if component != TOTAL and any(
            not math.isclose(bar.components.get(component, 0), 0) for bar in all_bars
        ):
            elements.append(
                _create_element("rect", x=x, y=y + 2, width=10, height=10, fill=COLOURS[component])
            )
            elements.append(_create_element("text", component, x=x + 14, y=y + 11))
            x += 26 + 7 * len(component)
    height = y + LINE_HEIGHT + PADDING
    return _create_element(
        "svg",
        E("title", title),
        _create_element("rect", width=WIDTH, height=height, fill="#fff"),
        *elements,
        viewBox=f"0 0 {WIDTH} {height}",
        width=WIDTH,
        role="img",
        fill=FOREGROUND_COLOUR,
        font_family="sans-serif",
        font_size=12,
    )


def draw_summary_chart(platform: Platform) -> Element:
    is_modelled = costs.HARDWARE not in platform.calibrations
    return draw_chart(
        f"{'Modelled' if is_modelled else 'Measured'} overhead over no mitigation, geometric mean",
        {
            f"{table.suite}, {table.calibration}": build_bars(table, DEFAULT_CONFIGS[1:])
            for table in platform.tables
            if table.suite in TARGET_SUITES
        },
    )


def serialize_svg(svg: Element) -> str:
    svg.set("xmlns", "http://www.w3.org/2000/svg")
    return etree.tostring(svg, encoding="unicode", pretty_print=True)
