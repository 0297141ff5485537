"""The `epti check` command."""

from contextlib import suppress

import click
import libvirt

from ...core.errors import EptiError
from ...core.model import ExitStatus, get_worst_status
from ...core.output import print_json, print_line
from ...core.serialization import serialize_object
from ...host import next_boot
from ...host.check import FACT_TITLES, HostCheck, check_host
from ...host.readiness import HostIssue, Impact
from ...system.local_host import LocalHost
from ...virt.client import is_local_uri
from ...virt.hosts import visit_hosts
from ...virt.ssh import is_ssh_uri
from .common import Cell, format_module_versions, get_local_host, print_table
from .options import (
    connect_option,
    get_hosts_file_uris,
    get_uris,
    is_json_output,
    json_option,
    timeout_option,
)

BOOLEAN_LABELS = {True: "yes", False: "no", None: "unknown"}
CONCLUSIONS = {
    ExitStatus.SAFE: ("Guests here can be safe from Meltdown.", "green"),
    ExitStatus.EXPOSED: ("This host is not ready.", "red"),
    ExitStatus.UNKNOWN: ("The readiness of this host is unknown.", "yellow"),
}
BOOT_CONCLUSIONS = {
    ExitStatus.SAFE: ("The next boot is safe.", "green"),
    ExitStatus.EXPOSED: ("After the next boot, this host would not protect guests.", "red"),
    ExitStatus.UNKNOWN: ("The readiness after the next boot is unknown.", "yellow"),
}


@click.command()
@click.option("--read-only", is_flag=True, help="Do not start a probe domain.")
@click.option(
    "--next-boot", "at_next_boot", is_flag=True, help="Check the modules of the next boot."
)
@click.option(
    "--kernel",
    metavar="RELEASE",
    help="With --next-boot, check this kernel instead of GRUB's default.",
)
@timeout_option(60)
@connect_option
@json_option
def check(
    read_only: bool, at_next_boot: bool, kernel: str | None, timeout_seconds: float
) -> ExitStatus:
    """Check whether a host can protect guests, and print a remedy for each issue.

    The host needs only libvirt; EPTI need not be installed. To query KVM and QEMU, the command
    briefly starts a paused probe domain of 16 MiB, if the connection is writable.

    Run it with --next-boot after each kernel update. That detects a failed or skipped DKMS
    build, and a module that Secure Boot would refuse. For a remote host it runs epti there, through
    SSH.
    """
    if at_next_boot:
        if len(get_uris()) > 1 or get_hosts_file_uris():
            return _check_next_boots(kernel, timeout_seconds)
        return _check_single_next_boot(kernel, timeout_seconds)
    if kernel:
        raise click.UsageError(f"--kernel {kernel} requires --next-boot")

    results = visit_hosts(lambda uri: _check_uri(uri, read_only), get_uris(), timeout_seconds)
    host_checks = [
        result.value or HostCheck(result.uri, None, None, {}, [_build_failure(result.error)])
        for result in results
    ]
    if is_json_output():
        print_json({"hosts": host_checks})
    else:
        for host_check in host_checks:
            _print_host_check(host_check)
    return get_worst_status(host_check.exit_status for host_check in host_checks)


def _check_uri(uri: str, read_only: bool) -> HostCheck:
    if not read_only:
        with suppress(EptiError, libvirt.libvirtError):
            return check_host(uri, write=True)
    return check_host(uri, write=False)


def _build_failure(error: str | None, remedy: str = "check libvirt and the URI") -> HostIssue:
    return HostIssue("unreachable", Impact.UNVERIFIED, str(error), remedy)


def _check_single_next_boot(kernel: str | None, timeout_seconds: float) -> ExitStatus:
    (uri,) = get_uris()
    boot_check = (
        next_boot.check_remote_next_boot(uri, kernel, timeout_seconds)
        if is_ssh_uri(uri)
        else next_boot.check_next_boot(get_local_host(), kernel)
    )
    if is_json_output():
        print_json(boot_check)
    else:
        print_next_boot(boot_check)
    return boot_check.exit_status


def _check_next_boots(kernel: str | None, timeout_seconds: float) -> ExitStatus:
    def check_uri(uri: str) -> next_boot.NextBootCheck:
        if is_local_uri(uri):
            return next_boot.check_next_boot(LocalHost(), kernel)
        return next_boot.check_remote_next_boot(uri, kernel, timeout_seconds)

    remedy = "check the URI and the SSH login, or run this command on the host"
    checks_by_uri = {
        result.uri: result.value
        or next_boot.NextBootCheck(None, None, None, [_build_failure(result.error, remedy)])
        for result in visit_hosts(check_uri, get_uris(), timeout_seconds)
    }
    if is_json_output():
        hosts = [{"uri": uri, **serialize_object(value)} for uri, value in checks_by_uri.items()]
        print_json({"hosts": hosts})
    else:
        for uri, boot_check in checks_by_uri.items():
            print_line(uri, "bold")
            print_next_boot(boot_check)
            click.echo()
    return get_worst_status(boot_check.exit_status for boot_check in checks_by_uri.values())


def _print_host_check(host_check: HostCheck) -> None:
    print_line(host_check.uri, "bold")
    if host_check.facts:
        rows = [
            ("CPU", host_check.cpu or "unknown"),
            ("Microcode", host_check.microcode or "unknown"),
        ]
        rows += [
            (FACT_TITLES[fact_name], BOOLEAN_LABELS[value])
            for fact_name, value in host_check.facts.items()
        ]
        print_table((), rows)
    _print_issues(host_check.issues)
    print_line(*CONCLUSIONS[host_check.exit_status])
    click.echo()


def _print_issues(issues: list[HostIssue]) -> None:
    for issue in issues:
        print_line(f"{issue.impact}: {issue.problem} ({issue.code})")
        print_line(f"  Remedy: {issue.remedy}")


def print_next_boot(boot_check: next_boot.NextBootCheck) -> None:
    loaded_cell, installed_cell = format_module_versions(boot_check.versions)
    rows: list[tuple[Cell, Cell]] = [
        ("Next kernel", boot_check.kernel or "unknown"),
        ("Its KVM modules", boot_check.modules or "unknown"),
        ("EPTI installed for it", installed_cell),
        ("Modules loaded now", loaded_cell),
        ("Signatures enforced", BOOLEAN_LABELS[boot_check.signatures_enforced]),
    ]
    print_table((), rows)
    _print_issues(boot_check.issues)
    print_line(*BOOT_CONCLUSIONS[boot_check.exit_status])
