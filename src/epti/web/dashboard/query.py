"""Selection, sorting and pagination of VMs by the request's query parameters."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flask import abort, request

from ...core.caveats import sort_caveats
from ...core.model import Caveat
from ...status.report import HAZARDS
from .filter_keys import STATE_FILTERS, FilterKey
from .hosts import VmSummary

PAGE_SIZE = 50
QUERY_PARAMETERS = ("q", "project", "host", "hazard", "show", "cause", "sort")
HAZARD_FILTERS = {"": "All hazards", **HAZARDS}
SORT_KEYS: dict[str, Callable[[VmSummary], Any]] = {
    "": lambda vm: vm.sort_key,
    "name": lambda vm: (vm.display_name.casefold(), vm.host_name),
    "host": lambda vm: (vm.host_name, vm.display_name.casefold()),
}


@dataclass(frozen=True)
class VmPage:
    """One page of the VMs that the request's query selects."""

    vms: Sequence[VmSummary]
    total_count: int
    page_number: int
    page_count: int
    # The 1-based index of `vms[0]` among all matching VMs.
    first_row_number: int
    # The options of the project and host filters: a title for each parameter value.
    project_titles: Mapping[str, str]
    host_titles: Mapping[str, str]

    @property
    def caveats(self) -> list[Caveat]:
        """The distinct caveats of `vms`."""
        return sort_caveats(caveat for vm in self.vms for caveat in vm.report.caveats)


def count_vms_by_filter(vms: Iterable[VmSummary]) -> Counter[FilterKey]:
    vm_counts = Counter[FilterKey]()
    for filter_keys, vm_count in Counter(vm.filter_keys for vm in vms).items():
        vm_counts.update(dict.fromkeys(filter_keys, vm_count))
    return vm_counts


def _get_query_choice(parameter_name: str, choices: Iterable[str]) -> str:
    if (value := request.args.get(parameter_name, "")) not in choices:
        expected_values = ", ".join(filter(None, choices))
        abort(
            400,
            f"The parameter '{parameter_name}' must be one of {expected_values},"
            f" but is {value!r:.40}.",
        )
    return value


def _build_option_titles(names_by_id: Mapping[str, str]) -> dict[str, str]:
    """Return `names_by_id` sorted by name, with the ID's prefix added to each ambiguous name."""
    name_counts = Counter(names_by_id.values())
    return {
        option_id: name if name_counts[name] == 1 else f"{name} ({option_id[:8]})"
        for option_id, name in sorted(names_by_id.items(), key=lambda pair: pair[1].casefold())
    }


def select_vm_page(vms: Sequence[VmSummary]) -> VmPage:
    search_terms = set(request.args.get("q", "").casefold().split())
    filter_key = (
        _get_query_choice("hazard", HAZARD_FILTERS),
        _get_query_choice("show", STATE_FILTERS),
    )
    project, host, alert_key = map(request.args.get, ("project", "host", "cause"))
    matching_vms = [
        vm
        for vm in vms
        if filter_key in vm.filter_keys
        and (not project or project in vm.report.project)
        and (not host or host in (vm.host_key, vm.host_name))
        and (not search_terms or all(map(vm.search_text.has_term, search_terms)))
        and (not alert_key or any(alert.key == alert_key for alert in vm.alerts))
    ]
    matching_vms.sort(key=SORT_KEYS[_get_query_choice("sort", SORT_KEYS)])
    page_count = max(1, math.ceil(len(matching_vms) / PAGE_SIZE))
    # The number of pages may have decreased since the link to this page was generated.
    page_number = min(max(1, request.args.get("page", 1, type=int)), page_count)
    offset = (page_number - 1) * PAGE_SIZE
    # A project is its name followed by its ID, of which Nova may omit one.
    projects = filter(None, {vm.report.project for vm in vms})
    return VmPage(
        matching_vms[offset : offset + PAGE_SIZE],
        len(matching_vms),
        page_number,
        page_count,
        offset + 1,
        _build_option_titles({project[-1]: project[0] for project in sorted(projects)}),
        _build_option_titles({vm.host_key: vm.host_name for vm in vms}),
    )
