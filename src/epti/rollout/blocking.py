"""Determine whether a policy would pause or expose a running guest."""

import time
from collections.abc import Mapping

from ..core.model import Finding, MeltdownMode, Reason, State, Status, ToolReason
from ..core.reasons import EXPLANATIONS
from ..enforcement import offload
from ..virt import client

POLL_SECONDS = 0.1
# QEMU updates its prediction once a second, and some guests can be checked only in user mode.
PREDICTION_TIMEOUT_SECONDS = 3.5

# The states in which `require` lets a guest run, after detection.
ADMITTED_STATES = (State.PROTECTED, State.PROTECTED_SLOW, State.NOT_NEEDED)


def get_prediction(domain_stats: client.DomainStats) -> Finding:
    """Return the predicted finding under `require`.

    The state is UNKNOWN for release 0.1.0, which reports no prediction.
    """
    return Finding(
        State.from_number(domain_stats.stats.get("qemu_epti_require_state")) or State.UNKNOWN,
        Reason.from_number(domain_stats.stats.get("qemu_epti_require_reason"))
        or ToolReason.UNREADABLE,
    )


def wait_for_prediction(virt_domain: client.Domain) -> client.DomainStats:
    """Poll `virt_domain` until its prediction is no longer pending, or the timeout expires."""
    deadline = time.monotonic() + PREDICTION_TIMEOUT_SECONDS
    while True:
        domain_stats = client.read_stats(virt_domain, wait=True)
        is_pending = get_prediction(domain_stats).state is State.PENDING
        if (
            not is_pending
            or domain_stats.status.policy is MeltdownMode.REQUIRE
            or time.monotonic() >= deadline
        ):
            return domain_stats
        time.sleep(POLL_SECONDS)


def describe_finding(finding: Finding) -> str:
    """Return the state and reason of a blocked guest, with the remedy."""
    if finding.reason is ToolReason.UNREADABLE:
        return f"{finding.state}, with a reason code that is unknown to this version of epti."
    return f"{finding}. {EXPLANATIONS[finding.reason]}"


def find_current_block_causes(mode: str | None, status: Status) -> list[str]:
    """Return why `mode` would pause a running guest, based only on its current `status`."""
    host_reasons = (ToolReason.NO_MODULES, Reason.POLICY_OFF)
    if (
        mode == MeltdownMode.REQUIRE
        and status.state is State.EXPOSED
        and status.reason not in host_reasons
    ):
        return [f"meltdown=require would pause the guest, which is {status}"]
    return []


def find_block_causes(status: Status, prediction: Finding) -> list[str]:
    """Return why a change to `require` is known to pause the guest."""
    if status.policy is MeltdownMode.REQUIRE or prediction.state in ADMITTED_STATES:
        return []
    if prediction.state is State.BLOCKED:
        return [f"meltdown=require would pause the guest as {describe_finding(prediction)}"]
    return find_current_block_causes(MeltdownMode.REQUIRE, status)


def find_offload_conflicts(values: Mapping[str, str], status: Status) -> dict[str, str]:
    """Return, by key, why settings in `values` cannot apply to a guest that relies on offload."""
    return {
        key: f"{key}={values[key]} would expose the running guest, which booted with offload and"
        " has no mitigation of its own. Change the policy of its next start, and shut it down."
        for key in offload.find_conflicting_keys(values, status.offload)
    }


def find_uncertainty_causes(status: Status, prediction: Finding) -> list[str]:
    """Return why it is unknown whether a change to `require` would pause the guest.

    A guest whose `status` is `pending` is accepted, as it would be at a start under `require`.
    """
    if status.policy is MeltdownMode.REQUIRE or prediction.state in ADMITTED_STATES:
        return []
    message_prefix = "cannot determine whether meltdown=require would pause the guest"
    if status.state is State.UNKNOWN:
        return [f"{message_prefix}, which is {status}. {EXPLANATIONS[status.reason]}"]
    if status.reason is Reason.POLICY_OFF:
        return [
            f"{message_prefix}: KVM runs no detection under meltdown=off, and its prediction is"
            f" {prediction.state}. Set `--meltdown auto` first, which pauses no guest, and wait"
            " until `epti status` shows protected or not-needed."
        ]
    return []
