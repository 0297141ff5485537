"""The remedies that depend on a domain's report.

Like those of `EXPLANATIONS`, their commands have the placeholders that `fill_commands` replaces.
"""

from collections.abc import Collection

from ..core.model import Finding, MeltdownMode, Reason, State
from ..core.reasons import EXPLANATIONS
from ..policy import metadata
from ..policy.settings import MDS, MELTDOWN
from .report import DomainReport

RESUME_REMEDY = (
    "To let it run exposed, run `epti policy set DOMAIN --meltdown auto --live --wait -c URI`, then"
    " `virsh -c URI resume DOMAIN`. If the host's `[minimum]` is `require`, lower that first. Under"
    " stock QEMU the guest needs a restart."
)
# KVM refuses the weaker mode of RESUME_REMEDY while the guest has offload.
OFFLOAD_RESUME_REMEDY = (
    "Under offload the guest has no mitigation of its own, so it cannot be resumed. To boot it with"
    " its own, run `epti policy set DOMAIN --offload off --config -c URI`, then"
    " `virsh -c URI destroy DOMAIN` and `virsh -c URI start DOMAIN`. That discards its memory."
)


def explain_finding(report: DomainReport, finding: Finding, hazards: Collection[str]) -> str:
    """Return the cause and the remedy of `finding`, which `report` has for each of `hazards`."""
    if finding.state is State.BLOCKED:
        resume_remedy = OFFLOAD_RESUME_REMEDY if report.offload else RESUME_REMEDY
        return f"{EXPLANATIONS[finding.reason]} {resume_remedy}"
    if finding.reason is Reason.POLICY_OFF:
        return _explain_policy_off(report, hazards)
    return EXPLANATIONS[finding.reason]


def _explain_policy_off(report: DomainReport, hazards: Collection[str]) -> str:
    # meltdown=off also disables mds=auto, so it can be the cause for either hazard.
    setting_keys = [
        key
        for key in (MELTDOWN.key, MDS.key)
        if report.in_effect.get(key) == MeltdownMode.OFF and key in (MELTDOWN.key, *hazards)
    ]
    if not setting_keys:
        return EXPLANATIONS[Reason.POLICY_OFF]
    requested_settings = report.policy.get_settings() if report.policy else {}
    # A requested mode that is not in effect must not be replaced by a weaker one.
    requested_modes = {
        key: setting.value
        for key, setting in requested_settings.items()
        if setting.value != MeltdownMode.OFF
    }
    options = " ".join(f"--{key} {requested_modes.get(key, 'auto')}" for key in setting_keys)
    return (
        f"The mode is off. `epti policy set DOMAIN {options} --live -c URI` enables protection"
        " until the guest stops. To keep it, change the source that"
        " `epti policy show DOMAIN -c URI` names."
    )


def explain_policy_error(report: DomainReport) -> str:
    """Return the effect and the remedy of `report.policy_error`."""
    effect = (
        "The current policy stays in effect, and the next start may fail."
        if report.running
        else "The domain cannot start."
    )
    if not str(report.policy_error).startswith(metadata.SOURCE):
        return (
            f"{effect} On the host, correct the file, check it with `epti policy validate`, and run"
            " `systemctl reload epti`."
        )
    scope_option = "--live" if report.running else "--config"
    remedy = (
        f"{effect} `epti policy set DOMAIN --reset {scope_option} -c URI` discards the invalid"
        " policy: add the intended settings to that command."
    )
    if report.running:
        return f"{remedy} Add `--config` if the persistent definition has the same error."
    return remedy
