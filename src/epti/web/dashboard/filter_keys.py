"""The hazard and state filters that select a VM, and the text that a search matches."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ...core import caveats
from ...core.model import State
from ...host.poller import DomainSnapshot
from ...status.report import HAZARDS
from .alerts import HAZARDS_BY_SUBJECT, KIND_TITLES, KINDS_BY_STATE, Alert
from .run_state import is_crashed

STATE_FILTERS: dict[str, str] = {
    "": "All states",
    "attention": "Needs attention",
    **KIND_TITLES,
    "fine": "No alerts",
    State.PROTECTED: "Protected",
    State.PENDING: "Pending",
    State.NOT_NEEDED: "Not needed",
    **caveats.TITLES,
    "paused": "Paused",
    "off": "Shut off",
}
# A hazard, or "" for any hazard, and a key of STATE_FILTERS.
type FilterKey = tuple[str, str]

# A UUID, an OpenStack ID, or the number in the libvirt name of a Nova instance.
HEX_ID_PATTERN = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){4}[0-9a-f]{8}|[0-9a-f]{32}|(?<=instance-)[0-9a-f]{8}"
)
# A shorter search term, such as "db", would occur in many hexadecimal IDs by chance.
MIN_ID_TERM_LENGTH = 6


def get_filter_keys(guest: DomainSnapshot, alerts: Sequence[Alert]) -> frozenset[FilterKey]:
    """Return each combination of a hazard and a state filter that selects `guest`."""
    if not guest.report.running:
        return frozenset({("", ""), *((hazard, "off") for hazard in ("", *HAZARDS))})
    # These describe the domain, so they apply whichever hazard is selected.
    domain_states = ["crashed"] * is_crashed(guest) + ["paused"] * guest.paused
    keys = {(hazard, state) for hazard in HAZARDS for state in domain_states}
    for hazard, finding in guest.report.get_findings().items():
        keys.add((hazard, KINDS_BY_STATE.get(finding.state, finding.state)))
        hazard_caveats = caveats.select_hazard_caveats(guest.report.caveats, hazard)
        keys.update((hazard, caveat) for caveat in hazard_caveats)
        alert_kinds = [
            alert.kind
            for alert in alerts
            if not alert.subjects or hazard in map(HAZARDS_BY_SUBJECT.get, alert.subjects)
        ]
        # A hazard without a state filter selects the guests that need attention for it.
        states = ("", "attention", *alert_kinds) if alert_kinds else ("fine",)
        keys.update((hazard, state) for state in states)
    keys |= {("", state) for _, state in keys if state != "fine"}
    return frozenset(keys if alerts else {*keys, ("", ""), ("", "fine")})


@dataclass(frozen=True)
class SearchText:
    """The case-folded text of a VM, with and without its hexadecimal IDs."""

    with_ids: str
    without_ids: str

    @classmethod
    def from_words(cls, words: Iterable[str]) -> Self:
        text = " ".join(words).casefold()
        return cls(text, HEX_ID_PATTERN.sub(" ", text))

    def has_term(self, term: str) -> bool:
        """Return whether the case-folded `term` occurs in the text."""
        return term in (self.with_ids if len(term) >= MIN_ID_TERM_LENGTH else self.without_ids)
