"""Forward a local socket to a socket in an emulated host, over the agent's serial line."""

import shlex
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .agent import Agent
from .errors import LabError


def _relay_connection(host: Agent, socat_address: str, client_socket: socket.socket) -> None:
    """Copy data between `client_socket` and `socat_address` in `host`, until either closes."""

    def send_to_client(data: bytes) -> None:
        with suppress(OSError):
            client_socket.sendall(data)

    def shut_down_client(_reason: str) -> None:
        with suppress(OSError):
            client_socket.shutdown(socket.SHUT_RDWR)

    with client_socket, suppress(LabError):
        process = host.start(
            f"exec socat - {shlex.quote(socat_address)}",
            stdout=send_to_client,
            on_end=shut_down_client,
        )
        with suppress(OSError):
            while data := client_socket.recv(1 << 16):
                process.write(data)
        process.kill()


@contextmanager
def _forward_listener(host: Agent, socat_address: str, listener: socket.socket) -> Iterator[None]:
    def accept_connections() -> None:
        with suppress(OSError):
            while True:
                relay_arguments = host, socat_address, listener.accept()[0]
                threading.Thread(
                    target=_relay_connection, args=relay_arguments, daemon=True
                ).start()

    with listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)


@contextmanager
def forward_port(host: Agent, port: int) -> Iterator[str]:
    """Yield a local HOST:PORT address that is forwarded to the loopback `port` of `host`."""
    listener = socket.create_server(("127.0.0.1", 0))
    with _forward_listener(host, f"TCP:127.0.0.1:{port}", listener):
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def forward_libvirt_socket(host: Agent) -> Iterator[str]:
    """Yield a libvirt URI that is forwarded to the read-only libvirt socket of `host`."""
    with tempfile.TemporaryDirectory(prefix="epti-") as socket_directory:
        socket_path = f"{socket_directory}/libvirt"
        listener = socket.create_server(socket_path, family=socket.AF_UNIX)
        with _forward_listener(host, "UNIX:/run/libvirt/libvirt-sock-ro", listener):
            yield f"qemu+unix:///system?socket={socket_path}"
