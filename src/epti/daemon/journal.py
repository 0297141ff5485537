"""The daemon's audit log: one line on stderr for each event, which systemd stores."""

import json
import os
import re
import sys
import syslog
import threading
from collections.abc import Mapping

from ..core.model import State

_lock = threading.Lock()


def write_event(
    event: str, fields: Mapping[str, object], priority: int = syslog.LOG_NOTICE
) -> None:
    """Write `event key=value ...`. Values are quoted to prevent injection of lines or fields."""
    formatted_fields = [
        f"{key}={_quote_value(value)}" for key, value in fields.items() if value is not None
    ]
    priority_prefix = f"<{priority}>" if "JOURNAL_STREAM" in os.environ else ""
    with _lock:
        print(priority_prefix + " ".join([event, *formatted_fields]), file=sys.stderr, flush=True)


def get_priority(state: object) -> int:
    return syslog.LOG_WARNING if state in (State.EXPOSED, State.BLOCKED) else syslog.LOG_NOTICE


def _quote_value(value: object) -> str:
    text = str(value)
    return text if re.fullmatch(r"[\w.:/-]+", text, re.ASCII) else json.dumps(text)
