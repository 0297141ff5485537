"""Parse the Markdown pages of the manual."""

import re
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

PROJECT_DIR = Path(__file__).parents[2]
PAGES = [PROJECT_DIR / "README.md", *sorted((PROJECT_DIR / "docs").glob("*.md"))]


@cache
def parse_page(page_path):
    """Return (heading of the enclosing section, token) for each block and inline token."""
    block_tokens = MarkdownIt().enable("table").parse(page_path.read_text())
    heading, tokens = None, []
    for index, block_token in enumerate(block_tokens):
        if block_token.type == "heading_open":
            heading = block_tokens[index + 1].content
        tokens += [(heading, token) for token in (block_token, *(block_token.children or ()))]
    return tokens


def format_anchor(heading):
    """Return the anchor that GitHub generates for `heading`."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def read_table_rows(page_path):
    """Return (heading, Markdown source of each cell) for each table body row of `page_path`."""
    rows, is_in_body = [], False
    for heading, token in parse_page(page_path):
        if token.type in ("tbody_open", "tbody_close"):
            is_in_body = token.type == "tbody_open"
        elif is_in_body and token.type == "tr_open":
            rows.append((heading, []))
        elif is_in_body and token.type == "inline":
            rows[-1][1].append(token.content)
    return rows
