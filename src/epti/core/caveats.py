"""The text of each caveat, and the mitigations that Linux disables under offload."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from .model import CAVEATS_BY_EXEMPTION_STATE, CAVEATS_BY_OFFLOAD, OFFLOAD_HAZARDS, Caveat


class DroppedMitigation(NamedTuple):
    """A mitigation that Linux disables under offload, and that EPTI does not replace."""

    code: str
    # Offload of any of these hazards disables the mitigation.
    hazards: tuple[str, ...]
    description: str


DROPPED_MITIGATIONS = (
    # Linux's arch_max_swapfile_size
    DroppedMitigation("l1tf-swap-limit", ("meltdown",), "its L1TF limit on the swap size"),
    # Linux's pfn_modify_allowed
    DroppedMitigation(
        "l1tf-mmio-check", ("meltdown",), "its L1TF check of PROT_NONE mappings of high MMIO"
    ),
    # Linux's smap_works_speculatively
    DroppedMitigation(
        "swapgs-fences",
        ("meltdown",),
        "its swapgs fences against Spectre v1 (if it uses SMAP and not FSGSBASE)",
    ),
    # Linux's l1tf_select_mitigation and mds_select_mitigation
    DroppedMitigation(
        "nosmt-options",
        tuple(OFFLOAD_HAZARDS),
        "the boot options that disable SMT because of the hidden vulnerability",
    ),
)

TITLES: dict[str, str] = {
    Caveat.MELTDOWN_OFFLOAD: "Meltdown offload",
    Caveat.MDS_OFFLOAD: "MDS offload",
    Caveat.EXEMPTIONS_ALLOWED: "Exemptions allowed",
    Caveat.EXEMPTIONS_IN_USE: "Exemptions in use",
}


def get_dropped_mitigations(offloaded_hazards: Collection[str]) -> list[DroppedMitigation]:
    return [
        mitigation
        for mitigation in DROPPED_MITIGATIONS
        if any(hazard in offloaded_hazards for hazard in mitigation.hazards)
    ]


def _describe_dropped_mitigations(hazard: str) -> str:
    descriptions = (mitigation.description for mitigation in get_dropped_mitigations([hazard]))
    return f"Linux also drops, without a replacement: {'; '.join(descriptions)}."


_EXEMPTION_EFFECT = "An exempt process can read the guest's kernel memory, by Meltdown and MDS."
_EXPLANATIONS: dict[str, str] = {
    Caveat.MELTDOWN_OFFLOAD: (
        "The guest's CPU reports immunity to Meltdown and L1TF, so EPTI replaces the guest's KPTI."
        f" {_describe_dropped_mitigations('meltdown')}"
    ),
    Caveat.MDS_OFFLOAD: (
        "The guest's CPU reports immunity to MDS, so EPTI replaces the guest's VERW."
        f" {_describe_dropped_mitigations('mds')}"
    ),
    Caveat.EXEMPTIONS_ALLOWED: (
        f"Root in the guest may exempt processes from EPTI. {_EXEMPTION_EFFECT}"
    ),
    Caveat.EXEMPTIONS_IN_USE: (
        f"Root in the guest has exempted a process from EPTI. {_EXEMPTION_EFFECT} The states apply"
        " only to the other processes."
    ),
}


def explain_caveat(caveat: str) -> str:
    """Return the text of `caveat`, which may be a code that a later version has stored."""
    return _EXPLANATIONS.get(caveat, "This version of epti does not know this caveat.")


def get_severity(caveat: str) -> int:
    """Return the positive rank of `caveat`. An unknown code has the highest rank."""
    return list(Caveat).index(Caveat(caveat)) + 1 if caveat in Caveat else len(Caveat) + 1


def sort_caveats[Code: str](caveats: Iterable[Code]) -> list[Code]:
    """Return the distinct elements of `caveats`, in order of increasing severity."""
    return sorted(set(caveats), key=lambda caveat: (get_severity(caveat), caveat))


def select_hazard_caveats[Code: str](caveats: Iterable[Code], hazard: str) -> tuple[Code, ...]:
    """Return the elements of `caveats` that qualify the state of `hazard`."""
    if hazard not in OFFLOAD_HAZARDS:
        return ()
    other_offloads = [caveat for key, caveat in CAVEATS_BY_OFFLOAD.items() if key != hazard]
    return tuple(caveat for caveat in caveats if caveat not in other_offloads)


def is_exemption_caveat(caveat: str) -> bool:
    return caveat in CAVEATS_BY_EXEMPTION_STATE.values()
