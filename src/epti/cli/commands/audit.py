"""The `epti audit` command."""

from collections import Counter
from datetime import UTC, datetime

import click

from ... import __version__
from ...core.domain_xml import DomainConfig
from ...core.errors import EptiError
from ...core.model import ExitStatus, get_exit_status
from ...core.output import print_json, print_line
from ...core.reasons import EXPLANATIONS, fill_commands
from ...status.collector import StatusCollector
from ...status.report import NOT_COVERED
from ...system import debugfs
from ...system.kvm_modules import get_loaded_modules
from ...virt import client
from .common import domain_argument, get_domain_uri, print_caveats, print_table
from .options import connect_option, is_json_output, json_option

PAGE_DESCRIPTIONS = {
    "stubs": "EPTI's code, with the addresses of the kernel's entry points",
    "slot": "two registers and the interrupt frame of a vCPU's last transition",
    "shadow-idt": "the interrupt vectors in use",
    "shadow-tss": "EPTI's own TSS",
    "gdt": "the guest's descriptors",
    "ldt-copy": "part of an LDT",
    "user-page": "a page that the guest maps as user-accessible",
    "unprotected": "all pages that the guest's page tables map",
    "exempt-processes": "the whole kernel, for exempt processes only",
}


@click.command()
@domain_argument
@connect_option
@json_option
def audit(domain: str) -> ExitStatus:
    """List the upper-half pages that still translate in a guest's user view.

    KVM first compares the guest's page tables with its shadow state. Requires root on the host. The
    exit status is that of the Meltdown verdict.
    """
    with client.connect(uri := get_domain_uri(domain)) as connection:
        collector = StatusCollector.from_connection(connection)
        if not collector.local_host:
            raise EptiError(
                f"an audit reads debugfs and must run on the host, but --connect is {uri}"
            )
        virt_domain = client.get_domain(connection, domain)
        if not virt_domain.isActive():
            raise EptiError(f"{domain} is not running")
        audit_result = debugfs.read_audit(virt_domain.name(), collector.local_host)
        status = collector.get_status(client.read_stats(virt_domain, wait=True))
        name, uuid = virt_domain.name(), virt_domain.UUIDString()
        identity = {
            "name": name,
            "uuid": uuid,
            "instance_name": DomainConfig.from_xml(virt_domain.XMLDesc()).instance_name,
            "host": collector.hostname,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "version": __version__,
            "modules": get_loaded_modules(collector.local_host),
        }

    if is_json_output():
        print_json(
            {**identity, "status": status, "audit": audit_result, "not_covered": NOT_COVERED}
        )
        return get_exit_status([status.state])
    explanation = fill_commands(EXPLANATIONS[status.reason], name, uuid, None)
    print_line(f"{domain}: {status}. {explanation}".strip())
    print_caveats(status.caveats)
    if audit_result is None:
        print_line("EPTI has no views for this guest, so its whole kernel translates.")
    else:
        rows = [
            (page.address, page.kind, PAGE_DESCRIPTIONS.get(page.kind, ""))
            for page in audit_result.translates
        ]
        print_table(["TRANSLATES", "KIND", "CONTENTS"], rows)
        frame_counts = Counter(
            page.kind for page in audit_result.executable if page.address != "all"
        )
        frame_descriptions = [f"{frame_count} {kind}" for kind, frame_count in frame_counts.items()]
        frame_descriptions += [
            f"all, {page.kind}" for page in audit_result.executable if page.address == "all"
        ]
        if frame_descriptions:
            print_line(f"Executable frames in the kernel view: {'; '.join(frame_descriptions)}")
        if audit_result.exempt:
            print_line(f"PML4s that are cached as exempt: {', '.join(audit_result.exempt)}")
        print_line(f"Repairs after untracked writes: {audit_result.repairs}")
    print_line(f"Not covered: {'; '.join(NOT_COVERED)}.")
    return get_exit_status([status.state])
