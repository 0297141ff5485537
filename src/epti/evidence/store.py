"""The SQLite database that holds one host's history.

It uses a rollback journal, because a reader of a write-ahead log needs write access to the
directory whenever the daemon is not running.
"""

import json
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ..core.errors import EptiError
from ..core.serialization import serialize_object
from .history import FORMAT_VERSION, MAX_TIME_MS, Context, Query, Span, is_safe

DATABASE_PATH = "/var/lib/epti/history/history.db"
READER_GROUP = "epti-history"
RETENTION_DAYS = 400
RETENTION_MS = RETENTION_DAYS * 86_400_000
MAX_DATABASE_BYTES = 1 << 30
PAGE_BYTES = 4096
LOCK_TIMEOUT_SECONDS = 10

SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, key INTEGER UNIQUE, start_ms, end_ms);
CREATE TABLE IF NOT EXISTS contexts (id INTEGER PRIMARY KEY, json TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS spans (
    run_id INTEGER, serial INTEGER, context_id INTEGER,
    hazard, start_ms, end_ms, state, reason, is_stopped,
    PRIMARY KEY (run_id, serial)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS spans_by_context ON spans (context_id);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Run(NamedTuple):
    """An interval in which one daemon process ran and the clock did not step."""

    key: int
    start_ms: int
    end_ms: int


# The key of a span's run, and the span's serial number.
type SpanKey = tuple[int, int]


def _has_schema(database: sqlite3.Connection) -> bool:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version not in (0, FORMAT_VERSION):
        raise sqlite3.NotSupportedError(f"the format is {version}, expected {FORMAT_VERSION}")
    return bool(version)


@contextmanager
def _open_transaction(path: Path) -> Iterator[sqlite3.Connection]:
    path.parent.parent.mkdir(parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o750, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS)) as database:
        database.execute(f"PRAGMA max_page_count = {MAX_DATABASE_BYTES // PAGE_BYTES}")
        if not _has_schema(database):
            database.executescript(SCHEMA)
        with database:
            yield database


def write_spans(path: Path, runs: Mapping[int, Run], spans: Mapping[SpanKey, Span]) -> None:
    """Insert or update `runs` and `spans` in one transaction. Raise sqlite3.Error or OSError."""
    context_texts = {
        context: json.dumps(context, default=serialize_object)
        for context in {span.context for span in spans.values()}
    }
    with _open_transaction(path) as database:
        database.executemany(
            "INSERT INTO runs (key, start_ms, end_ms) VALUES (?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET end_ms = excluded.end_ms",
            runs.values(),
        )
        database.executemany(
            "INSERT OR IGNORE INTO contexts (json) VALUES (?)", zip(context_texts.values())
        )
        database.executemany(
            "INSERT INTO spans VALUES ((SELECT id FROM runs WHERE key = ?), ?,"
            " (SELECT id FROM contexts WHERE json = ?), ?, ?, ?, ?, ?, ?)"
            " ON CONFLICT DO UPDATE SET end_ms = excluded.end_ms, state = excluded.state,"
            " is_stopped = excluded.is_stopped",
            ((*key, context_texts[span.context], *span[1:]) for key, span in spans.items()),
        )


def delete_expired_spans(path: Path) -> None:
    """Delete the spans that ended more than RETENTION_MS of the daemon's running time ago.

    The current time is not used, so that a wrong clock deletes nothing.
    """
    with _open_transaction(path) as database:
        remaining_ms = RETENTION_MS
        for run_id, start_ms, end_ms in database.execute(
            "SELECT id, start_ms, end_ms FROM runs ORDER BY id DESC"
        ).fetchall():
            if end_ms - start_ms > remaining_ms:
                database.execute(
                    "DELETE FROM spans WHERE run_id < :id OR run_id = :id AND end_ms < :limit",
                    {"id": run_id, "limit": end_ms - remaining_ms},
                )
                database.execute("DELETE FROM runs WHERE id < ?", (run_id,))
                database.execute(
                    "DELETE FROM contexts WHERE id NOT IN (SELECT context_id FROM spans)"
                )
                return
            remaining_ms -= end_ms - start_ms


def is_corruption(error: Exception) -> bool:
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def rename_corrupt_database(path: Path) -> Path:
    """Rename `path`, so that the next write creates a new database. Return the new path."""
    return path.rename(path.with_name(f"{path.name}.corrupt-{time.time_ns()}"))


def _read_trusted_bounds(database: sqlite3.Connection) -> dict[int, list[int]]:
    """Return, by run ID, the first and last time for which the run's clock is trusted.

    After a backward step, two runs have timestamps in one interval, and one clock was wrong. The
    shorter run is taken to be that one.
    """
    runs = database.execute("SELECT id, start_ms, end_ms FROM runs ORDER BY id").fetchall()
    bounds = {run_id: [0, MAX_TIME_MS] for run_id, _, _ in runs}
    for (old_id, old_start, old_end), (new_id, new_start, new_end) in pairwise(runs):
        if new_start < old_end:
            if old_end - old_start < new_end - new_start:
                bounds[old_id][1] = new_start
            else:
                bounds[new_id][0] = old_end
    return bounds


def _select_spans(database: sqlite3.Connection, query: Query) -> Iterator[Span]:
    bounds = _read_trusted_bounds(database)
    for context_id, text in database.execute("SELECT id, json FROM contexts").fetchall():
        if not query.matches_context(context := Context.from_json(json.loads(text))):
            continue
        for run_id, hazard, start_ms, end_ms, state, reason, is_stopped in database.execute(
            "SELECT run_id, hazard, start_ms, end_ms, state, reason, is_stopped FROM spans"
            " WHERE context_id = ? AND end_ms >= ? AND start_ms < ?",
            (context_id, query.since_ms, query.until_ms),
        ):
            first_ms, last_ms = bounds[run_id] if is_safe(state) else (0, MAX_TIME_MS)
            interval = max(start_ms, first_ms), min(end_ms, last_ms)
            if interval[0] <= interval[1]:
                yield Span(context, hazard, *interval, state, reason, bool(is_stopped))


def read_spans(path: Path, query: Query) -> list[Span]:
    """Return the spans that match `query`, without safe spans from an untrusted clock."""
    try:
        # SQLite's error for a file that it cannot open does not name the cause.
        path.open("rb").close()
        uri = f"{path.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, timeout=LOCK_TIMEOUT_SECONDS, uri=True)) as database:
            database.execute("BEGIN")
            return list(_select_spans(database, query)) if _has_schema(database) else []
    except FileNotFoundError as error:
        raise EptiError(f"{path} does not exist: the epti service has stored no history") from error
    except PermissionError as error:
        raise EptiError(f"reading {path} requires root or the group {READER_GROUP}") from error
    except (sqlite3.Error, OSError, ValueError, TypeError, KeyError) as error:
        raise EptiError(f"cannot read the history {path}: {error}") from error
