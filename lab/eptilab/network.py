"""An IP link between two emulated hosts, through mailboxes at the end of their transfer disks.

Bochs's network backends require root, or listen on all addresses of this machine and transfer one
small frame per millisecond. lab/guest/wire.c implements the hosts' side of the link.
"""

import os
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from .builders import images, programs
from .host import MAILBOX_BYTES, TRANSFER_DISK_BYTES, EmulatedHost

SECTOR_SIZE = 512
OUTBOX_OFFSET = TRANSFER_DISK_BYTES
INBOX_OFFSET = OUTBOX_OFFSET + MAILBOX_BYTES
# The header's fields are the sequence number of the batch in the mailbox, the sequence number of
# the last batch received from the peer, and the batch's length in bytes.
MAILBOX_HEADER = struct.Struct("<HHI")
POLL_INTERVAL_SECONDS = 0.003

# A large MTU minimizes the number of emulated instructions per transferred byte.
MTU = 65000
# These addresses are in the block that is reserved for documentation (RFC 5737).
HOST_ADDRESSES = ("192.0.2.1", "192.0.2.2")


class Mailboxes:
    """The inbox and outbox of one host, on the disk with the file descriptor `disk_fd`.

    A batch is acknowledged when it is copied to the peer's inbox, so a host can write the next
    batch while the peer reads.
    """

    def __init__(self, disk_fd: int) -> None:
        self.disk_fd = disk_fd
        self.inbox_sequence = self.acknowledged_sequence = self.inbox_length = 0

    def read_header(self) -> tuple[int, ...]:
        return MAILBOX_HEADER.unpack(os.pread(self.disk_fd, MAILBOX_HEADER.size, OUTBOX_OFFSET))

    def write_header(self) -> None:
        header_fields = self.inbox_sequence, self.acknowledged_sequence, self.inbox_length
        os.pwrite(self.disk_fd, MAILBOX_HEADER.pack(*header_fields), INBOX_OFFSET)

    def forward_to(self, peer: "Mailboxes") -> None:
        """Copy a new batch from the outbox to the inbox of `peer`, if that inbox is free."""
        outbox_sequence, _, batch_length = self.read_header()
        _, peer_acknowledged_sequence, _ = peer.read_header()
        if (
            outbox_sequence != self.acknowledged_sequence
            and peer_acknowledged_sequence == peer.inbox_sequence
        ):
            batch = os.pread(self.disk_fd, batch_length, OUTBOX_OFFSET + SECTOR_SIZE)
            os.pwrite(peer.disk_fd, batch, INBOX_OFFSET + SECTOR_SIZE)
            self.acknowledged_sequence = peer.inbox_sequence = outbox_sequence
            peer.inbox_length = batch_length
            peer.write_header()
            self.write_header()


class Link:
    """The connection between two hosts. Setting `closed_event` stops the forwarding."""

    def __init__(self, first_mailboxes: Mailboxes, second_mailboxes: Mailboxes) -> None:
        self._endpoints = first_mailboxes, second_mailboxes
        self._is_cut = False
        self.closed_event = threading.Event()

    @contextmanager
    def cut(self) -> Iterator[None]:
        """Stop forwarding for the duration of the context, without notifying the hosts."""
        self._is_cut = True
        try:
            yield
        finally:
            self._is_cut = False

    def forward_until_closed(self) -> None:
        first_mailboxes, second_mailboxes = self._endpoints
        while not self.closed_event.wait(POLL_INTERVAL_SECONDS):
            if not self._is_cut:
                first_mailboxes.forward_to(second_mailboxes)
                second_mailboxes.forward_to(first_mailboxes)


@contextmanager
def joined(hosts: Mapping[str, EmulatedHost]) -> Iterator[Link]:
    """Connect two hosts. The keys of `hosts` become their names in /etc/hosts."""
    (tun_module,) = images.resolve_debian_modules(["tun"])
    wire_program = programs.build_program(
        "wire", programs.SOURCE_DIR / "wire.c", flags=("-Werror",)
    )
    hosts_entries = "".join(
        f"{address} {hostname}\n" for address, hostname in zip(HOST_ADDRESSES, hosts, strict=True)
    )
    with ExitStack() as stack:
        disk_fds = []
        for address, host in zip(HOST_ADDRESSES, hosts.values(), strict=True):
            host.run(
                f"insmod {host.put_once(tun_module)}"
                f" && nice -n -10 {host.put_once(wire_program)} {OUTBOX_OFFSET}"
                f" && ip address add {address}/24 dev wire && ip link set wire mtu {MTU} up"
                f" && printf '{hosts_entries}' >> /etc/hosts"
            )
            disk_fds.append(
                stack.enter_context((host.directory / "transfer.img").open("r+b")).fileno()
            )
        link = Link(*map(Mailboxes, disk_fds))
        forwarding_thread = threading.Thread(target=link.forward_until_closed, daemon=True)
        forwarding_thread.start()
        stack.callback(forwarding_thread.join)
        stack.callback(link.closed_event.set)
        yield link
