"""Run `epti` on a remote host, through the SSH login of its libvirt URI.

libvirt does not expose a host's boot files, epti.toml or history, so they are read on the host.
"""

import atexit
import json
import shlex
import subprocess
from collections.abc import Callable, Sequence
from subprocess import PIPE
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from ..core.errors import EptiError
from ..core.output import SCHEMA_VERSION
from .client import UnreachableError

SSH_TRANSPORTS = ("ssh", "libssh", "libssh2")
SSH_FAILURE_STATUS = 255
COMMAND_NOT_FOUND_STATUS = 127
MAX_MESSAGE_LENGTH = 500


def is_ssh_uri(uri: str) -> bool:
    return uri.partition("://")[0].partition("+")[2].lower() in SSH_TRANSPORTS


def _split_uri(uri: str) -> tuple[SplitResult, dict[str, str]]:
    """Return the parts of `uri`, whose port is valid, and its parameters."""
    try:
        uri_parts = urlsplit(uri)
        _ = uri_parts.port
    except ValueError as error:
        raise EptiError(f"invalid URI {uri}: {error}") from error
    # In libvirt's URIs a plus sign is not a space.
    return uri_parts, dict(parse_qsl(uri_parts.query.replace("+", "%2B")))


def build_login_command(uri: str, *, is_batch: bool = False) -> list[str]:
    """Return the ssh command for the host of `uri`, without a remote command.

    The user, the port and the parameters of an SSH URI have the same meaning as in libvirt. Any
    other URI supplies only the host name. If `is_batch` is true, ssh never prompts.
    """
    uri_parts, parameters = _split_uri(uri)
    port, user = uri_parts.port, uri_parts.username
    # ssh matches host names in its configuration by case, which `hostname` does not preserve.
    host = uri_parts.netloc.rpartition("@")[2].removesuffix(f":{port}").strip("[]")
    if not is_ssh_uri(uri):
        if not host:
            raise EptiError(f"{uri} has no host name for SSH")
        port, user, parameters = None, None, {}
    command = [parameters.get("command", "ssh"), "-T", "-e", "none"]
    command += ["-p", str(port)] if port else []
    command += ["-l", unquote(user)] if user else []
    command += ["-i", parameters["keyfile"]] if "keyfile" in parameters else []
    if "known_hosts" in parameters:
        command += ["-o", f'UserKnownHostsFile="{parameters["known_hosts"]}"']
    if is_batch or parameters.get("no_tty", "0") != "0":
        command += ["-o", "BatchMode=yes"]
    if parameters.get("no_verify", "0") != "0":
        command += ["-o", "StrictHostKeyChecking=no"]
    return [*command, "--", host or "localhost"]


def build_ssh_command(uri: str, arguments: Sequence[str]) -> list[str]:
    """Return the command that runs `epti --json ARGUMENTS` on the host of the SSH URI `uri`."""
    if not is_ssh_uri(uri):
        raise EptiError(
            f"this command must run on the host, which requires an SSH URI such as"
            f" qemu+ssh://HOST/system, but the URI is {uri}"
        )
    uri_parts, parameters = _split_uri(uri)
    local_uri = parameters.get("name", f"{uri_parts.scheme.split('+')[0]}+unix://{uri_parts.path}")
    epti_command = shlex.join(["epti", "--json", f"--connect={local_uri}", *arguments])
    # With `cat`, /dev/stdin is a pipe, which can be opened. Some SSH servers pass a socket.
    return [*build_login_command(uri), f"cat | {epti_command}"]


def run_ssh(uri: str, command: Sequence[str], stdin: bytes, timeout_seconds: float) -> bytes:
    """Run the ssh `command` for `uri`, and return its output. Raise EptiError if it has none."""
    try:
        process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    except OSError as error:
        raise EptiError(f"cannot run {command[0]}: {error.strerror}") from error
    # visit_hosts abandons this thread at its own timeout, and the interpreter may then exit.
    atexit.register(process.kill)
    with process:
        try:
            stdout, stderr = process.communicate(stdin, timeout_seconds)
        except subprocess.TimeoutExpired as error:
            raise UnreachableError(f"no response within {timeout_seconds:g} seconds") from error
        finally:
            process.kill()
            atexit.unregister(process.kill)
    message = " ".join(stderr.decode(errors="replace").split())[-MAX_MESSAGE_LENGTH:]
    if process.returncode == SSH_FAILURE_STATUS:
        raise UnreachableError(f"cannot connect to {uri}: {message}")
    if process.returncode == COMMAND_NOT_FOUND_STATUS:
        raise EptiError(f"the package epti is not installed on the host: {message}")
    if not stdout:
        raise EptiError(f"epti on the host exited with status {process.returncode}: {message}")
    return stdout


def run_remote_command[Result](
    uri: str,
    arguments: Sequence[str],
    parse_document: Callable[[Any], Result],
    timeout_seconds: float,
    stdin: bytes = b"",
) -> Result:
    """Run `epti --json ARGUMENTS` on the host of `uri`, and return its parsed document.

    Raise EptiError if the command fails, or if `parse_document` cannot parse its output.
    """
    stdout = run_ssh(uri, build_ssh_command(uri, arguments), stdin, timeout_seconds)
    try:
        document = dict(json.loads(stdout))
        # Release 0.1.0 prints version 1 without the key.
        if (schema_version := document.get("schema_version", 1)) != SCHEMA_VERSION:
            raise ValueError(f"schema_version is {schema_version}, expected {SCHEMA_VERSION}")
        if "error_code" in document:
            raise EptiError(f"epti on the host failed: {document['error']}")
        return parse_document(document)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise EptiError(f"cannot parse the output of epti on the host: {error!r:.200}") from error
