"""An index that finds the glob patterns that match a name, without a linear scan."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from .settings import PolicyError, quote_value

MAX_PATTERN_LENGTH = 1024
MAX_PATTERNS_PER_LITERAL = 1024

# fnmatch's wildcards. An unclosed `[` consumes the rest of the pattern, so the index has fewer
# literals for it but stays correct.
WILDCARD_PATTERN = re.compile(r"[*?]|\[!?+\]?+[^\]]*+\]?")


def is_glob(value: str) -> bool:
    return WILDCARD_PATTERN.search(value) is not None


class GlobIndex:
    """Indexes each pattern by its least common literal, which any matching name must contain."""

    def __init__(self, patterns: Iterable[str], location: str = "glob") -> None:
        """Raise PolicyError if `patterns` exceed MAX_PATTERN_LENGTH or MAX_PATTERNS_PER_LITERAL.

        `location` is the prefix of the error message.
        """
        literals_by_pattern = {pattern: _split_literals(pattern, location) for pattern in patterns}
        literal_counts = Counter(
            literal
            for pattern_literals in literals_by_pattern.values()
            for literal in pattern_literals
        )
        self._patterns_by_literal: dict[str, list[str]] = defaultdict(list)
        for pattern, pattern_literals in literals_by_pattern.items():
            literal = min(
                pattern_literals,
                key=lambda candidate_literal: (
                    literal_counts[candidate_literal],
                    -len(candidate_literal),
                ),
            )
            self._patterns_by_literal[literal].append(pattern)
            if len(self._patterns_by_literal[literal]) > MAX_PATTERNS_PER_LITERAL:
                raise PolicyError(
                    location,
                    f"more than {MAX_PATTERNS_PER_LITERAL} globs, such as {quote_value(pattern)},"
                    f" have no literal text more specific than {quote_value(literal)}; merge them"
                    " or list names",
                )
        self._literal_lengths = {len(literal) for literal in self._patterns_by_literal}
        # Compilation is much slower than indexing, so a pattern is compiled on its first lookup.
        self._compiled_patterns: dict[str, re.Pattern[str]] = {}

    def find_matches(self, name: str) -> Iterator[str]:
        """Yield each pattern for which fnmatchcase(name, pattern) is true."""
        substrings = {
            name[start_index : start_index + literal_length]
            for literal_length in self._literal_lengths
            for start_index in range(len(name) - literal_length + 1)
        }
        for substring in substrings:
            for pattern in self._patterns_by_literal.get(substring, ()):
                if pattern not in self._compiled_patterns:
                    self._compiled_patterns[pattern] = re.compile(fnmatch.translate(pattern))
                if self._compiled_patterns[pattern].match(name):
                    yield pattern


def _split_literals(pattern: str, location: str) -> list[str]:
    """Return the distinct literals between the wildcards of `pattern`, or [""] if there is none."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise PolicyError(
            location,
            f"the glob {quote_value(pattern)} is longer than {MAX_PATTERN_LENGTH} characters",
        )
    return list(dict.fromkeys(filter(None, WILDCARD_PATTERN.split(pattern)))) or [""]
