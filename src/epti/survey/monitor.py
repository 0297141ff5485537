"""Read a running guest's registers and RAM with the monitor commands of stock QEMU.

virDomainMemoryPeek is not used: each call writes guest memory to a file on the host, and adds
that file to the domain's AppArmor profile.
"""

import json
import re
import time
from array import array
from functools import cached_property
from typing import Any

import libvirt_qemu

from ..virt import client
from .library import PAGE_SIZE, Registers
from .model import GuestSurveyError, SurveyReason

# A Linux guest needs fewer than 300 reads.
MAX_PAGE_READS = 1024
WORD_COUNT = PAGE_SIZE // 8

CR4_VMXE = 1 << 13
EFER_SVME = 1 << 12

# Each group is a field of Registers, as a hexadecimal number in the output of `info registers`.
REGISTERS_PATTERN = re.compile(
    r" CPL=(?P<cpl>\d) .* SMM=(?P<smm>\d) .*"
    r"\nLDT=(?P<ldt_selector>\w+) (?P<ldt_base>\w+) (?P<ldt_limit>\w+) (?P<ldt_flags>\w+).*"
    r"\nTR =(?P<tss_selector>\w+) (?P<tss_base>\w+) .*"
    r"\nGDT= +(?P<gdt_base>\w+) (?P<gdt_limit>\w+).*"
    r"\nIDT= +(?P<idt_base>\w+) (?P<idt_limit>\w+).*"
    r"\nCR0=(?P<cr0>\w+) CR2=\w+ CR3=(?P<cr3>\w+) CR4=(?P<cr4>\w+).*"
    r"\nEFER=(?P<efer>\w+)".replace(r"\w", "[0-9a-f]"),
    re.DOTALL,
)
# The BARs of an assigned device have the type `ramd`, and do not match.
RAM_RANGE_PATTERN = re.compile(
    r"^ +([0-9a-f]{16})-([0-9a-f]{16}) \(prio -?\d+, (?:nv-)?ram\)", re.MULTILINE
)
WORD_PATTERN = re.compile(r" 0x([0-9a-f]{16})")


def _build_output_error(command_line: str, output: str) -> GuestSurveyError:
    # The message must contain neither the guest's registers nor its memory.
    excerpt = re.sub(r"[0-9a-f]{4,}", "*", output).strip()[-80:]
    message = f"unexpected output of `{command_line}`: {excerpt!r}"
    return GuestSurveyError(SurveyReason.UNREADABLE, message)


class GuestMonitor:
    """The monitor of one domain. Each method may raise GuestSurveyError or libvirtError."""

    def __init__(self, domain: client.Domain, deadline: float) -> None:
        """No command is sent after `deadline`, a value of time.monotonic()."""
        self._domain = domain
        self._deadline = deadline
        self._pages: dict[int, bytes] = {}
        self._read_count = 0

    def _execute(self, command: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the whole QMP reply, which has the key `return` or `error`."""
        if time.monotonic() > self._deadline:
            raise GuestSurveyError(SurveyReason.NOT_SURVEYED)
        request = json.dumps({"execute": command, "arguments": arguments})
        reply: dict[str, Any] = json.loads(
            libvirt_qemu.qemuMonitorCommand(self._domain, request, 0)
        )
        return reply

    def _query(self, command: str, arguments: dict[str, Any]) -> Any:
        reply = self._execute(command, arguments)
        if "return" not in reply:
            message = f"QMP command {command} failed: {reply.get('error', {}).get('desc')}"
            raise GuestSurveyError(SurveyReason.UNREADABLE, message)
        return reply["return"]

    def _execute_hmp(self, command_line: str, vcpu_index: int = 0) -> str:
        arguments = {"command-line": command_line, "cpu-index": vcpu_index}
        return str(self._query("human-monitor-command", arguments))

    @cached_property
    def vcpu_paths(self) -> dict[int, str]:
        """The QOM path of each vCPU, by index."""
        return {vcpu["cpu-index"]: vcpu["qom-path"] for vcpu in self._query("query-cpus-fast", {})}

    @cached_property
    def _ram_ranges(self) -> list[range]:
        output = self._execute_hmp("info mtree -f")
        ram_ranges = [
            range(int(first_address, 16), int(last_address, 16) + 1)
            for view in output.split("FlatView #")
            if '\n AS "memory",' in view
            for first_address, last_address in RAM_RANGE_PATTERN.findall(view)
        ]
        if not ram_ranges:
            raise _build_output_error("info mtree -f", output)
        return ram_ranges

    def _read_registers(self, vcpu_index: int) -> Registers:
        output = self._execute_hmp("info registers", vcpu_index)
        if not (registers_match := REGISTERS_PATTERN.search(output)):
            raise _build_output_error("info registers", output)
        values = {name: int(text, 16) for name, text in registers_match.groupdict().items()}
        return Registers(is_64bit_code="\nRIP=" in output, **values)

    def _read_nested_run_count(self, vcpu_index: int) -> int | None:
        """Return the vCPU's number of nested VM entries, or None if it may run a nested guest."""
        provider = {"provider": "kvm", "names": ["guest_mode", "nested_run"]}
        vcpu_paths = [self.vcpu_paths[vcpu_index]]
        reply = self._execute(
            "query-stats", {"target": "vcpu", "vcpus": vcpu_paths, "providers": [provider]}
        )
        stats = {
            stat["name"]: stat["value"]
            for result in reply.get("return", ())
            for stat in result["stats"]
        }
        return None if stats.get("guest_mode", True) else stats.get("nested_run")

    def sample_vcpu(self, vcpu_index: int) -> Registers | None:
        """Return the registers of a vCPU, or None if they may be those of a nested guest."""
        registers = self._read_registers(vcpu_index)
        # A nested guest's registers have one of these bits too.
        if not (registers.cr4 & CR4_VMXE or registers.efer & EFER_SVME):
            return registers
        if (run_count := self._read_nested_run_count(vcpu_index)) is None:
            return None
        registers = self._read_registers(vcpu_index)
        return registers if self._read_nested_run_count(vcpu_index) == run_count else None

    def read_page(self, gfn: int) -> bytes | None:
        """Return the content of frame `gfn`, possibly from the cache, or None if it is not RAM.

        The guest chooses `gfn`. QEMU would also read a device's registers, with side effects.
        """
        if gfn in self._pages:
            return self._pages[gfn]
        address = gfn * PAGE_SIZE
        if not any(address in ram and address + PAGE_SIZE - 1 in ram for ram in self._ram_ranges):
            return None
        if self._read_count == MAX_PAGE_READS:
            raise GuestSurveyError(SurveyReason.READ_LIMIT)
        self._read_count += 1

        command_line = f"xp /{WORD_COUNT}gx {address:#x}"
        output = self._execute_hmp(command_line)
        words = array("Q", bytes.fromhex("".join(WORD_PATTERN.findall(output))))
        if len(words) != WORD_COUNT:
            raise _build_output_error(command_line, output)
        words.byteswap()
        self._pages[gfn] = words.tobytes()
        return self._pages[gfn]

    def evict_top_level_tables(self, registers: Registers) -> None:
        """Remove the table at CR3, and its counterpart under Linux's KPTI, from the cache."""
        gfn = registers.cr3 % (1 << 52) // PAGE_SIZE
        self._pages.pop(gfn, None)
        self._pages.pop(gfn ^ 1, None)

    def evict_all_pages(self) -> None:
        self._pages.clear()
