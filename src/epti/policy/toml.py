"""Parse TOML with input limits that prevent quadratic time and uncaught errors in tomllib."""

import re
import tomllib
from typing import Any

from .settings import PolicyError

MAX_BYTES = 8 << 20
MAX_KEY_PARTS = 16
MAX_TOKEN_LENGTH = 256

# Each closing delimiter is optional, so that an unterminated string is scanned only once.
STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
# Patterns that are invalid outside strings and comments, with their error messages.
LIMIT_PATTERNS = {
    rf"(?:\.[^.,=\n]*+){{{MAX_KEY_PARTS}}}": f"a dotted key has more than {MAX_KEY_PARTS} parts",
    rf"\b\w{{{MAX_TOKEN_LENGTH + 1}}}": (
        f"a number or bare key is longer than {MAX_TOKEN_LENGTH} characters"
    ),
}


def parse_toml(content: bytes, path: str) -> dict[str, Any]:
    """Return the document in `content`, or raise a PolicyError that includes `path`."""
    if len(content) > MAX_BYTES:
        raise PolicyError(path, f"the file is larger than {MAX_BYTES >> 20} MiB")
    try:
        text = content.decode("utf-8-sig")
        _check_limits(text, path)
        return tomllib.loads(text)
    except ValueError as error:
        raise PolicyError(path, f"invalid TOML or UTF-8: {error}") from error
    except RecursionError as error:
        raise PolicyError(path, "arrays or tables are nested too deeply") from error


def _check_limits(text: str, path: str) -> None:
    stripped_text = STRING_OR_COMMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    for pattern, message in LIMIT_PATTERNS.items():
        if match := re.search(pattern, stripped_text):
            line_number = stripped_text.count("\n", 0, match.start()) + 1
            raise PolicyError(f"{path}: line {line_number}", message)
