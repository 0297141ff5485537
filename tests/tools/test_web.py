"""Test the HTTP server of `epti dashboard` and `epti metrics`, started through those commands."""

import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from eptilab.dashboard import run_server

from epti.cli.entry_point import epti as root_command
from epti.web.server import Address

CONNECT_OPTION = "--connect=test:///default"


def get_response_status(url, method="GET", host_header=None):
    url_parts = urlsplit(url)
    connection = HTTPConnection("127.0.0.1", url_parts.port, timeout=120)
    connection.request(method, url_parts.path, headers={"Host": host_header} if host_header else {})
    with connection.getresponse() as response:
        return response.status


@pytest.fixture(scope="module", params=["dashboard", "metrics"])
def url(request):
    with run_server(request.param, CONNECT_OPTION, "--listen=0", "--allow-host=Ops.example") as url:
        yield url


@pytest.mark.parametrize("command", ["dashboard", "metrics"])
def test_default_address_is_loopback(command):
    context = root_command.get_command(None, command).make_context(command, [])
    assert context.params["address"].host == "127.0.0.1"


@pytest.mark.parametrize(
    ("host_header", "expected_status"),
    [
        (None, 200),
        ("localhost:9000", 200),
        ("[::1]:9000", 200),
        ("ops.example.:443", 200),
        ("rebound.example", 403),
        ("localhost.rebound.example", 403),
        ("127.0.0.1.rebound.example:80", 403),
    ],
)
def test_only_allowed_host_headers_are_accepted(url, host_header, expected_status):
    assert get_response_status(url, host_header=host_header) == expected_status


@pytest.mark.parametrize("host_header", ["rebound.example@localhost", "["])
def test_malformed_host_header_is_rejected(url, host_header):
    """waitress returns 400. Debian 13's waitress accepts the header, and EPTI then returns 403."""
    assert get_response_status(url, host_header=host_header) in (400, 403)


@pytest.mark.parametrize(
    ("address_text", "expected_host", "expected_port"),
    [("80", "127.0.0.1", 80), (":80", "", 80), ("[::1]:0", "::1", 0), ("ops:80", "ops", 80)],
)
def test_address_is_parsed(address_text, expected_host, expected_port):
    assert Address.parse(address_text) == Address(expected_host, expected_port)


@pytest.mark.parametrize("address_text", ["", "ops", "::1", "65536", "-1", "ops:"])
def test_invalid_address_error_includes_the_value(epti, address_text):
    result = epti("dashboard", CONNECT_OPTION, f"--listen={address_text}")
    assert result.status == 1
    assert f"'{address_text}' is not PORT" in result.err


def test_port_in_use_error_includes_the_address(epti):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = epti("metrics", CONNECT_OPTION, "--listen", port)
    assert result.status == 1
    assert result.err == f"epti: cannot listen on 127.0.0.1:{port}: Address already in use\n"
