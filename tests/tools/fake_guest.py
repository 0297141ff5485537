"""The memory and registers of a small Linux-like guest, and a QEMU monitor that shows them."""

import json
import re
import struct
from collections import defaultdict

import libvirt_qemu
import pytest
from eptilab.builders import survey_library
from fake_libvirt import STOCK_KVM_STATS

from epti.survey import library, sampler

PAGE_SIZE = 4096
RAM_SIZE = 1 << 30
DEVICE_ADDRESS = 0xFED00000
PRESENT, WRITABLE, USER, LARGE, NX = 1, 2, 4, 0x80, 1 << 63
TABLE_FLAGS = PRESENT | WRITABLE | USER
ADDRESS_MASK = (1 << 52) - PAGE_SIZE

KERNEL_CR3, USER_CR3 = 0x2000, 0x3000
TEXT = 0xFFFFFFFF81000000
SYSCALL_HANDLER, INTERRUPT_HANDLER, C_FUNCTION = TEXT, TEXT + 0x1000, TEXT + 0x10000
DATA = TEXT + (1 << 21)
IDT, GDT, TSS = (0xFFFFFE0000000000 + index * PAGE_SIZE for index in range(3))
TSS_SELECTOR = 0x40
RECURSIVE_ADDRESS = 0xFFFFF68000000000

SWAPGS = bytes.fromhex("0f01f8")
SAVE_RSP = bytes.fromhex("654889242514600000")
PUSH_RAX, RET = b"\x50", b"\xc3"
LOAD_CR3 = bytes.fromhex("0f22dc")
# test %eax, %eax; jz over the load
CONDITIONAL_LOAD_CR3 = bytes.fromhex("85c07403") + LOAD_CR3
VERW = bytes.fromhex("0f002d00000000")
SYSRETQ = bytes.fromhex("480f07")
# add $8, %rsp; iretq
IRETQ = bytes.fromhex("4883c40848cf")

MEMORY_MAP = f"""\
FlatView #0\r
 AS "I/O", root: io\r
 Root memory region: io\r
  0000000000000000-0000000000000007 (prio 0, i/o): dma-chan\r
\r
FlatView #1\r
 AS "memory", root: system\r
 AS "cpu-memory-0", root: system\r
 Root memory region: system\r
  0000000000000000-{RAM_SIZE - 1:016x} (prio 0, ram): pc.ram KVM\r
  00000000fe000000-00000000fe00ffff (prio 0, ramd): 0000:03:00.0 BAR 0 mmaps[0] KVM\r
  {DEVICE_ADDRESS:016x}-{DEVICE_ADDRESS + 0xFFF:016x} (prio 0, i/o): hpet\r
\r
FlatView #2\r
 AS "e1000", root: bus master container\r
 Root memory region: vtd-iommu\r
  0000000000000000-ffffffffffffffff (prio 0, ram): another address space\r
"""


class FakeGuest:
    """A guest with one vCPU.

    `cr3_load` is the code that switches page tables, and `has_kpti` whether a process uses the
    second set. `verw` is "sites", "function" or None. `cpls` is the CPL of each sample; the last
    one repeats.
    """

    def __init__(self, cr3_load=b"", has_kpti=False, verw=None, cpls=(0,), exit_code=b""):
        self.pages = defaultdict(lambda: bytearray(PAGE_SIZE))
        self.next_address = 0x100000
        self.cpls = list(cpls)
        self.has_kpti = has_kpti
        self.cr0, self.cr4, self.is_64bit_code = 0x80050033, 0x6F0, True
        self.nested_stats = iter(())
        self.commands = []
        # Called before each command, to simulate a guest that keeps running.
        self.run_guest = lambda _command: None

        site_code = exit_code + (VERW if verw == "sites" else b"")
        for address, prologue, return_code in (
            (SYSCALL_HANDLER, SAVE_RSP, SYSRETQ),
            (INTERRUPT_HANDLER, PUSH_RAX, IRETQ),
        ):
            code = SWAPGS + prologue + cr3_load
            code += struct.pack("<Bi", 0xE8, C_FUNCTION - (address + len(code) + 5))
            self.add_page(address, code + cr3_load + SWAPGS + site_code + return_code, PRESENT)
        function_code = (VERW if verw == "function" else b"") + RET
        self.add_page(C_FUNCTION, function_code, PRESENT, cr3s=[KERNEL_CR3])
        self.set_entry(KERNEL_CR3, DATA, 2, (1 << 24) | PRESENT | WRITABLE | LARGE | NX)

        self.add_page(IDT, build_gate(INTERRUPT_HANDLER, 0x8E) * 256)
        tss_descriptor = struct.pack("<QQ", 0x8B << 40 | (TSS & 0xFFFF) << 16, TSS >> 32)
        self.gdt_address = self.add_page(GDT, bytes(TSS_SELECTOR) + tss_descriptor)
        self.add_page(TSS, b"")

    def allocate_page(self):
        self.next_address += PAGE_SIZE
        return self.next_address

    def write_memory(self, address, content):
        offset = address % PAGE_SIZE
        self.pages[address - offset][offset : offset + len(content)] = content

    def get_entry_address(self, cr3, virtual_address, depth):
        """Return the address of the entry at `depth`, and create any missing parent table."""
        table_address = cr3
        if depth:
            parent_address = self.get_entry_address(cr3, virtual_address, depth - 1)
            offset = parent_address % PAGE_SIZE
            (entry,) = struct.unpack_from("<Q", self.pages[parent_address - offset], offset)
            table_address = entry & ADDRESS_MASK or self.allocate_page()
            self.write_memory(parent_address, struct.pack("<Q", table_address | TABLE_FLAGS))
        return table_address + (virtual_address >> (39 - 9 * depth)) % 512 * 8

    def set_entry(self, cr3, virtual_address, depth, entry):
        entry_address = self.get_entry_address(cr3, virtual_address, depth)
        self.write_memory(entry_address, struct.pack("<Q", entry))

    def add_page(self, virtual_address, content, flags=PRESENT | NX, cr3s=(KERNEL_CR3, USER_CR3)):
        """Map a new page with `content`, and return its physical address."""
        address = self.allocate_page()
        self.write_memory(address, content.ljust(PAGE_SIZE, b"\0" if flags & NX else b"\xcc"))
        for cr3 in cr3s:
            self.set_entry(cr3, virtual_address, 3, address | flags)
        return address

    def format_registers(self):
        cpl = self.cpls.pop(0) if len(self.cpls) > 1 else self.cpls[0]
        cr3 = USER_CR3 if cpl == 3 and self.has_kpti else KERNEL_CR3
        name, width = ("RIP", 16) if self.is_64bit_code else ("EIP", 8)
        tss_base = f"{TSS % 16**width:0{width}x}"
        lines = (
            "\r\nCPU#0",
            f"{name}={0:0{width}x} RFL=00000246 [---Z-P-] CPL={cpl} II=0 A20=1 SMM=0 HLT=1",
            f"LDT=0000 {0:0{width}x} ffffffff 00c00000",
            f"TR ={TSS_SELECTOR:04x} {tss_base} 00004087 00008b00 DPL=0 TSS64-busy",
            f"GDT=     {GDT:016x} 0000007f",
            f"IDT=     {IDT:016x} 00000fff",
            f"CR0={self.cr0:08x} CR2={0:016x} CR3={cr3:016x} CR4={self.cr4:08x}",
            "DR6=00000000ffff0ff0 DR7=0000000000000400",
            "EFER=0000000000000d01",
        )
        return "".join(f"{line}\r\n" for line in lines)

    def format_page(self, address):
        return "".join(
            f"{address + 16 * index:016x}: {low_word:#018x} {high_word:#018x}\r\n"
            for index, (low_word, high_word) in enumerate(
                struct.iter_unpack("<QQ", self.pages[address])
            )
        )

    def execute(self, command, arguments):
        """Return the result of a QMP command. Fail for any command that could change the guest."""
        command = arguments.get("command-line", command)
        self.commands.append(command)
        self.run_guest(command)
        if command == "query-cpus-fast":
            return [{"cpu-index": 0, "qom-path": "/machine/unattached/device[0]"}]
        if command == "query-stats":
            guest_mode, run_count = next(self.nested_stats)
            values = {"guest_mode": guest_mode, "nested_run": run_count}
            return [{"stats": [{"name": name, "value": value} for name, value in values.items()]}]
        if command == "info mtree -f":
            return MEMORY_MAP
        if command == "info registers":
            return self.format_registers()
        address = int(re.fullmatch(r"xp /512gx (0x\w+)", command)[1], 16)
        assert address < RAM_SIZE, f"{address:#x} is not RAM"
        return self.format_page(address)


def build_gate(handler, attributes):
    return struct.pack(
        "<HHBBHQ", handler & 0xFFFF, 0x10, 0, attributes, handler >> 16 & 0xFFFF, handler >> 32
    )


def add_recursive_entry(guest):
    guest.set_entry(KERNEL_CR3, RECURSIVE_ADDRESS, 0, KERNEL_CR3 | PRESENT | WRITABLE)


def install_fake_monitor(fake_libvirt):
    """Return a function that starts a FakeGuest as a domain on a host with stock KVM."""
    guests_by_name, monkeypatch = {}, fake_libvirt.monkeypatch

    def run_monitor_command(domain, request_text, _flags):
        request = json.loads(request_text)
        result = guests_by_name[domain.name()].execute(request["execute"], request["arguments"])
        return json.dumps({"return": result})

    def start_domain(guest, name="web", metadata=""):
        guests_by_name[name] = guest
        return fake_libvirt.start_domain(name, metadata, kvm_stats=STOCK_KVM_STATS)

    monkeypatch.setenv(library.PATH_VARIABLE, str(survey_library.build_library()))
    monkeypatch.setattr(libvirt_qemu, "qemuMonitorCommand", run_monitor_command)
    monkeypatch.setattr(sampler, "SAMPLE_INTERVAL_SECONDS", 0.001)
    return start_domain


@pytest.fixture
def start_guest(fake_libvirt):
    return install_fake_monitor(fake_libvirt)
