"""The HTTP server of the dashboard and the metrics."""

import ipaddress
import logging
import signal
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..core.errors import EptiError

# The size limit for a request's headers and for its body. No endpoint accepts a body, and browsers
# send shorter headers.
MAX_REQUEST_BYTES = 64 << 10


@dataclass(frozen=True)
class Address:
    # The host name or IP address. An empty string is the wildcard address.
    host: str
    port: int

    @classmethod
    def parse(cls, address_text: str) -> Self:
        """Parse `address_text`. PORT alone selects loopback, and :PORT the wildcard address."""
        host, separator, port_text = address_text.rpartition(":")
        is_bracketed = host.startswith("[") and host.endswith("]")
        is_valid_port = (
            port_text.isascii()
            and port_text.isdigit()
            and len(port_text) <= 5
            and int(port_text) <= 0xFFFF
        )
        if not is_valid_port or (":" in host and not is_bracketed):
            raise ValueError(f"'{address_text}' is not PORT, :PORT, HOST:PORT or [IPV6]:PORT")
        return cls(host.strip("[]") if separator else "127.0.0.1", int(port_text))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def open_listener(address: Address) -> socket.socket:
    try:
        if not address.host and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", address.port), family=socket.AF_INET6, dualstack_ipv6=True
            )
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family)
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise EptiError(f"cannot listen on {address}: {cause.partition(' (while')[0]}") from error


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def get_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    is_wildcard = ipaddress.ip_address(host).is_unspecified
    return f"http://{Address(socket.gethostname() if is_wildcard else host, port)}/"


def restrict_host_names(
    host_names: Collection[str], application: WSGIApplication
) -> WSGIApplication:
    """Reject a request unless its Host header is in `host_names`, localhost or an IP address.

    This prevents DNS rebinding, in which another site resolves its own name to this address so that
    its scripts can read the pages.
    """
    allowed_names = {
        host_name.lower().rstrip(".") for host_name in (*host_names, "localhost") if host_name
    }

    def is_allowed_host(host_header: str) -> bool:
        with suppress(ValueError):
            host_name = (urlsplit(f"//{host_header}").hostname or "").rstrip(".")
            return "@" not in host_header and (
                host_name in allowed_names or bool(ipaddress.ip_address(host_name))
            )
        return False

    def check_host_header(
        environ: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]:
        if is_allowed_host(environ.get("HTTP_HOST", "localhost")):
            return application(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "text/plain; charset=utf-8")])
        return [b"The Host header is not allowed. Use an IP address, or --allow-host.\n"]

    return check_host_header


def serve_application(application: WSGIApplication, listener: socket.socket) -> None:
    """Serve `application` on `listener` until SIGINT or SIGTERM."""
    from waitress.server import create_server

    # waitress logs a warning for each request that is queued for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        create_server(
            application,
            sockets=[listener],
            ident="epti",
            # With hundreds of hosts, file descriptors exceed select()'s FD_SETSIZE.
            asyncore_use_poll=True,
            max_request_header_size=MAX_REQUEST_BYTES,
            max_request_body_size=MAX_REQUEST_BYTES,
        ).run()
