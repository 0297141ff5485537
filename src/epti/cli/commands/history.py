"""The `epti history` command."""

import json
import sys

import click

from ...core.errors import EptiError
from ...core.output import add_schema_version
from ...core.serialization import serialize_object
from ...evidence import store
from ...evidence.history import Query, serialize_spans
from .common import get_local_host

MAX_QUERY_BYTES = 1 << 16


@click.command()
@click.option(
    "--query-from-stdin",
    is_flag=True,
    help="Print only the part that `epti report` requests on standard input.",
)
def history(query_from_stdin: bool) -> None:
    """Export this host's history of all guests, for `epti report --history`.

    Requires root or the group epti-history. `epti report` runs this command on remote hosts.
    """
    query = Query()
    if query_from_stdin:
        content = sys.stdin.buffer.read(MAX_QUERY_BYTES + 1)
        if len(content) > MAX_QUERY_BYTES:
            raise EptiError(f"the history query is larger than {MAX_QUERY_BYTES >> 10} KiB")
        query = Query.from_json(content)
    spans = store.read_spans(get_local_host().get_path(store.DATABASE_PATH), query)
    document = add_schema_version(serialize_spans(spans))
    print(json.dumps(document, separators=(",", ":"), default=serialize_object))
