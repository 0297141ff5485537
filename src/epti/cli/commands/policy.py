"""The `epti policy` commands."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import click
import libvirt

from ...core.domain_xml import DomainConfig, format_domain_name
from ...core.errors import EptiError
from ...core.model import ExitStatus
from ...core.output import print_json, print_line
from ...core.reasons import EXPLANATIONS
from ...policy import metadata
from ...policy.resolve import Policy
from ...policy.settings import SETTINGS, Layer
from ...rollout import update
from ...status.collector import StatusCollector
from ...virt import client
from .common import create_collector, domain_argument, get_domain_uri, print_table
from .options import (
    connect_option,
    host_config_option,
    is_json_output,
    json_option,
    seconds_option,
)
from .policy_validate import validate

SETTING_HELP = {
    "meltdown": (
        "off: no protection. auto: protect the guest if that is necessary and possible. force:"
        " protect it even if that is unnecessary. require: like auto, but refuse to start or PAUSE"
        " a guest that cannot be protected; auto and force run it exposed."
    ),
    "mds": (
        "off: do not clear the CPU's buffers. auto: clear them if the CPU is affected by MDS and"
        " the guest does not clear them. clear: clear them for every supported guest."
    ),
    "smt": (
        "share: allow any task on a vCPU's sibling thread. auto: isolate the vCPUs if that is"
        " necessary and possible. isolate: isolate them, or refuse the start."
    ),
    "passthrough": (
        "allow: allow any assigned device. viommu: allow only devices behind a guest IOMMU. listed:"
        " allow only the devices given with --device. deny: allow no device."
    ),
    "offload": (
        "on: from its next cold boot, a Linux guest is told that the CPU is immune, and leaves its"
        " mitigations to EPTI; it is then never run exposed. off: the guest keeps its mitigations."
    ),
    "exemptions": (
        "allow: root in the guest can exempt processes, which can then read the guest's kernel."
        " deny: isolate every process."
    ),
}


@click.group()
@connect_option
@json_option
def policy() -> None:
    """Show, change and validate domain policies."""


@policy.command()
@domain_argument
@click.option(
    "--config", "persistent", is_flag=True, help="Show the policy of the persistent definition."
)
@host_config_option
@connect_option
@json_option
def show(domain: str, persistent: bool, host_config: Path | None) -> ExitStatus:
    """Show each setting of a domain, with its source.

    A remote host's epti.toml cannot be read. Without a record from its daemon, only the metadata is
    shown, and the exit status is 3.
    """
    with client.connect(get_domain_uri(domain)) as connection:
        domain_xml = client.get_domain(connection, domain).XMLDesc(
            libvirt.VIR_DOMAIN_XML_INACTIVE * persistent
        )
        definition = DomainConfig.from_xml(domain_xml)
        assessment = create_collector(connection, host_config).assess_domain(definition)
    if assessment and assessment.error:
        raise EptiError(assessment.error)
    metadata_layer = metadata.parse_domain_policy(definition)
    resolved_policy, record_timestamp = (
        (assessment.policy, assessment.recorded) if assessment else (None, None)
    )

    if definition.instance_name and not is_json_output():
        print_line(format_domain_name(definition.name, definition.instance_name), "bold")
    if is_json_output():
        metadata_values = {**metadata_layer.values, "devices": metadata_layer.devices}
        print_json(
            {
                **_get_identity(definition),
                "policy": resolved_policy,
                "metadata": metadata_values,
                "recorded": record_timestamp,
            }
        )
    elif resolved_policy:
        _print_policy(resolved_policy)
        if record_timestamp:
            print_line(f"Source: the host record of {record_timestamp}.")
    else:
        rows = [(setting.key, metadata_layer.values.get(setting.key, "-")) for setting in SETTINGS]
        print_table(["SETTING", "IN METADATA"], rows)
        print_line(
            "The host's defaults, rules and minimum are unknown, and may change these values."
        )
    return ExitStatus.SAFE if resolved_policy else ExitStatus.UNKNOWN


def _get_identity(domain: DomainConfig) -> dict[str, str | None]:
    return {"name": domain.name, "uuid": domain.uuid, "instance_name": domain.instance_name}


def _print_policy(resolved_policy: Policy) -> None:
    rows = [
        (
            key,
            setting.value,
            f"{setting.source}, overriding {setting.overruled}"
            if setting.overruled
            else setting.source,
        )
        for key, setting in resolved_policy.get_settings().items()
    ]
    print_table(["SETTING", "VALUE", "FROM"], rows)
    if resolved_policy.devices is not None:
        print_line(f"Admitted devices: {', '.join(resolved_policy.devices) or 'none'}")
    if resolved_policy.needs_guest_iommu:
        print_line("Devices must be behind a guest IOMMU.")


def _add_setting_options(function: Callable[..., Any]) -> Callable[..., Any]:
    for setting in reversed(SETTINGS):
        choices = click.Choice([*map(str, setting.values), update.INHERIT])
        help_text = SETTING_HELP[setting.key]
        function = click.option(f"--{setting.key}", type=choices, help=help_text)(function)
    return function


@policy.command("set")
@domain_argument
@_add_setting_options
@click.option(
    "--device",
    "devices",
    metavar="ID",
    multiple=True,
    help="An allowed device, for --passthrough listed. Repeatable.",
)
@click.option(
    "--reset", is_flag=True, help="Discard the current policy first, even if it is invalid."
)
@click.option("--live", is_flag=True, help="Change the running domain.")
@click.option("--config", "persistent", is_flag=True, help="Change the persistent definition.")
@click.option(
    "--force",
    is_flag=True,
    help="Store the policy even if it cannot be met or would pause the guest.",
)
@click.option(
    "--wait", is_flag=True, help="Wait until the policy is in effect; fail if the guest is blocked."
)
@seconds_option("--timeout", "timeout_seconds", default=30, help_text="The timeout for --wait.")
@connect_option
@json_option
def set_policy(
    domain: str,
    *,
    devices: tuple[str, ...],
    reset: bool,
    live: bool,
    persistent: bool,
    force: bool,
    wait: bool,
    timeout_seconds: float,
    **setting_values: str | None,
) -> ExitStatus:
    """Change the policy in a domain's metadata.

    Omitted settings keep their value, and `inherit` removes a setting, so that the host's value
    applies. Without --live or --config, the change affects the domain's current state, as in virsh.

    `--meltdown require` can pause a guest: one that EPTI cannot protect, such as a 32-bit kernel
    without KPTI, stays paused as `blocked` until the mode is relaxed and the guest is resumed.
    Without --force, nothing is changed if that would happen to the running guest now, or if it is
    under `off` and the result is unknown. A kernel that it boots later can still be blocked.

    Nova rewrites an instance's XML at every start, so --config is refused for one. Use a [[rule]]
    in /etc/epti/epti.toml.
    """
    policy_update = update.PolicyUpdate(
        {key: value for key, value in setting_values.items() if value}, devices, reset
    )
    if not (policy_update.values or devices or reset):
        raise click.UsageError("specify a setting to change, such as --meltdown require")
    with client.connect(get_domain_uri(domain), write=True) as connection:
        virt_domain = client.get_domain(connection, domain)
        if not live and not persistent:
            live = bool(virt_domain.isActive())
            persistent = not live
        if live and not virt_domain.isActive():
            raise EptiError(f"{domain} is not running; use --config")
        if persistent and not virt_domain.isPersistent():
            raise EptiError(f"{domain} is transient, and has no persistent definition; use --live")
        if wait and not live:
            raise click.UsageError(
                f"--wait requires a live change, but only the persistent definition of {domain}"
                " would change"
            )

        for definition, layer, flags in _plan_updates(
            virt_domain, policy_update, live, persistent, force
        ):
            update.store_policy(virt_domain, definition, layer, flags)
        domain_report = (
            update.wait_until_applied(virt_domain, policy_update.keys, timeout_seconds)
            if wait
            else None
        )
        unsupported_causes = (
            update.find_unsupported_causes(policy_update, client.read_stats(virt_domain).status)
            if live
            else []
        )
        if persistent and virt_domain.hasManagedSaveImage():
            print_line(f"epti: {update.MANAGED_SAVE_WARNING}", "yellow", stderr=True)

    for cause in unsupported_causes:
        print_line(f"epti: {EXPLANATIONS[cause]}", "yellow", stderr=True)
    if is_json_output():
        print_json(
            {
                **_get_identity(definition),
                "live": live,
                "config": persistent,
                "status": domain_report,
            }
        )
    elif domain_report and domain_report.policy:
        _print_policy(domain_report.policy)
        print_line(f"{domain_report.name}: {domain_report.meltdown}")
    else:
        scopes = ["the running domain"] * live + ["the next start"] * persistent
        print_line(f"{domain}: the policy is stored for {' and '.join(scopes)}.")
    return ExitStatus.SAFE


def _plan_updates(
    virt_domain: client.Domain,
    policy_update: update.PolicyUpdate,
    live: bool,
    persistent: bool,
    force: bool,
) -> list[tuple[DomainConfig, Layer, int]]:
    """Check the selected definitions, and return the definition, layer and flags of each update.

    Raise EptiError if a check fails, so that no definition is changed.
    """
    collector = StatusCollector.from_connection(virt_domain.connect())
    updates, blockers = [], []
    if persistent:
        definition = DomainConfig.from_xml(virt_domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE))
        update.check_config_owner(definition)
        layer = policy_update.build_layer(definition)
        updates.append((definition, layer, libvirt.VIR_DOMAIN_AFFECT_CONFIG))
        if collector.local_host and not force:
            blockers += update.find_start_blockers(definition, layer, collector.local_host)
    if live:
        definition = DomainConfig.from_xml(virt_domain.XMLDesc())
        layer = policy_update.build_layer(definition)
        updates.append((definition, layer, libvirt.VIR_DOMAIN_AFFECT_LIVE))
        if not force:
            blockers += update.find_live_blockers(virt_domain, definition, policy_update, collector)
    if blockers:
        remedy = "Nothing was changed. --force stores the policy anyway."
        raise EptiError(
            update.fill_domain_commands("\n".join([*dict.fromkeys(blockers), remedy]), virt_domain)
        )
    return updates


policy.add_command(validate)


@policy.command()
def schema() -> None:
    """Print the RELAX NG schema of the policy in a domain's metadata."""
    click.echo(files("epti.policy").joinpath("policy.rng").read_text(), nl=False)
