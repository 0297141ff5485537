"""Read the history of a host: from its database, over SSH, or from an exported file."""

import json
from pathlib import Path

from ..core.errors import EptiError
from ..core.serialization import serialize_object
from ..system.local_host import LocalHost
from ..virt import ssh
from ..virt.client import is_local_uri
from . import store
from .history import Query, Span, parse_spans

# The query is sent on stdin, so that no shell parses it, and a key can be limited to this command.
REMOTE_COMMAND = "epti history --query-from-stdin"
MAX_HISTORY_BYTES = 1 << 30


def build_ssh_command(uri: str) -> list[str]:
    """Return the command line that runs REMOTE_COMMAND on the host of the libvirt URI `uri`."""
    return [*ssh.build_login_command(uri, is_batch=True), REMOTE_COMMAND]


def read_host_spans(uri: str, query: Query, timeout_seconds: float) -> list[Span]:
    if is_local_uri(uri):
        return store.read_spans(LocalHost().get_path(store.DATABASE_PATH), query)
    stdin = json.dumps(query, default=serialize_object).encode()
    return parse_spans(ssh.run_ssh(uri, build_ssh_command(uri), stdin, timeout_seconds), query, uri)


def read_file_spans(path: Path, query: Query) -> list[Span]:
    if path.stat().st_size > MAX_HISTORY_BYTES:
        raise EptiError(f"{path}: the history is larger than {MAX_HISTORY_BYTES >> 30} GiB")
    return parse_spans(path.read_bytes(), query, str(path))
