"""Check the manual's links and file names, and its tables of states and reason codes."""

import ast
import re
from fnmatch import fnmatch
from urllib.parse import urlsplit

import pytest
from manual_pages import PAGES, PROJECT_DIR, format_anchor, parse_page, read_table_rows

from epti.core.model import Reason, State, ToolReason
from epti.policy.lint import WarningCode

# These pages are outside the manual, and contain links to it.
REFERRING_PAGES = [PROJECT_DIR / "CHANGELOG.md", PROJECT_DIR / "tests/kvm-unit/README.md"]
CODES_PAGE = PROJECT_DIR / "docs/codes.md"
SOURCE_DIRECTORIES = (
    "bench debian guest-tools host kvm lab monitoring qemu-patches scripts src tests"
)


def format_page_id(page_path):
    return str(page_path.relative_to(PROJECT_DIR))


def get_anchors(page_path):
    headings = [heading for heading, token in parse_page(page_path) if token.type == "heading_open"]
    return [format_anchor(heading) for heading in headings]


def get_relative_links(page_path):
    """Return (target path, anchor) for each relative link and image in `page_path`."""
    link_targets = [
        token.attrGet("href") or token.attrGet("src") for _, token in parse_page(page_path)
    ]
    return [
        ((page_path.parent / url.path).resolve() if url.path else page_path, url.fragment)
        for url in map(urlsplit, filter(None, link_targets))
        if not url.scheme
    ]


def get_code_rows(heading):
    """Return (code, second cell) for each row of the table under `heading` in codes.md."""
    return [
        (cells[0].strip("`"), cells[1])
        for row_heading, cells in read_table_rows(CODES_PAGE)
        if row_heading == heading
    ]


def get_documented_codes(source_pattern):
    """Return the codes in the reason table that have a source matching `source_pattern`."""
    return {
        code
        for code, sources in get_code_rows("Reason codes")
        if re.search(rf"(^|; )({source_pattern})\b", sources)
    }


def find_constructor_calls(class_name):
    """Return the positional arguments of each call of `class_name` in src/epti, as AST nodes."""
    return [
        node.args
        for path in (PROJECT_DIR / "src/epti").rglob("*.py")
        if f"{class_name}(" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == class_name
    ]


@pytest.fixture(scope="module")
def source_paths():
    """Return the project-relative path of each source file and directory, with a leading /."""
    source_directories = [PROJECT_DIR / name for name in SOURCE_DIRECTORIES.split()]
    paths = [
        *source_directories,
        *(path for directory in source_directories for path in directory.rglob("*")),
    ]
    return [f"/{path.relative_to(PROJECT_DIR)}" for path in paths]


@pytest.mark.parametrize("page_path", PAGES + REFERRING_PAGES, ids=format_page_id)
def test_relative_links_and_anchors_resolve(page_path):
    broken_links = [
        f"{path.name}#{anchor}"
        for path, anchor in get_relative_links(page_path)
        if not path.exists() or (anchor and get_anchors(path).count(anchor) != 1)
    ]
    assert not broken_links, f"{format_page_id(page_path)} has broken links: {broken_links}"


@pytest.mark.parametrize("page_path", PAGES, ids=format_page_id)
def test_named_source_files_exist(page_path, source_paths):
    top_level_pattern = SOURCE_DIRECTORIES.replace(" ", "|")
    path_pattern = rf"({top_level_pattern})/[\w./*-]+|\w[\w/*-]*\.(c|h|S|py|rng|cfg)"
    missing_paths = [
        token.content
        for _, token in parse_page(page_path)
        if token.type == "code_inline" and re.fullmatch(path_pattern, token.content)
        if not any(fnmatch(path, f"*/{token.content.rstrip('/')}") for path in source_paths)
    ]
    assert not missing_paths, f"{format_page_id(page_path)} names missing files: {missing_paths}"


@pytest.mark.parametrize("page_path", PAGES + REFERRING_PAGES, ids=format_page_id)
def test_no_table_renders_as_text(page_path):
    texts = [token.content for _, token in parse_page(page_path) if token.type == "text"]
    assert [text for text in texts if "|---" in text] == []


def test_readme_links_to_every_page():
    linked_paths = {path for path, _ in get_relative_links(PAGES[0])}
    assert [
        page_path.name for page_path in PAGES[1:] if page_path.resolve() not in linked_paths
    ] == []


def test_state_table_matches_the_enum():
    assert get_code_rows("States") == [(state, str(index)) for index, state in enumerate(State)]


def test_reason_table_has_one_row_with_known_sources_for_each_code():
    rows = get_code_rows("Reason codes")
    assert len(rows) == len(dict(rows))
    sources = {re.match(r"\w+", entry)[0] for _, cell in rows for entry in cell.split("; ")}
    assert sources == {
        *("KVM", "status", "drift", "host", "boot", "migration", "rule", "QEMU", "guest")
    }


def test_reason_table_has_the_number_of_each_kvm_reason():
    numbers_by_code = {
        code: int(match[1])
        for code, sources in get_code_rows("Reason codes")
        if (match := re.match(r"KVM (\d+)", sources))
    }
    assert numbers_by_code == {reason: index for index, reason in enumerate(Reason)}


@pytest.mark.parametrize(
    ("source_pattern", "enum_class"), [("status|drift", ToolReason), ("rule", WarningCode)]
)
def test_reason_table_matches_the_enum(source_pattern, enum_class):
    assert get_documented_codes(source_pattern) == set(enum_class)


@pytest.mark.parametrize(
    ("source_pattern", "class_name"),
    [("host|boot", "HostIssue"), ("migration", "MigrationBlocker")],
)
def test_reason_table_matches_the_constructor_calls(source_pattern, class_name):
    codes = {code.value for code, *_ in find_constructor_calls(class_name)}
    assert get_documented_codes(source_pattern) == codes


def test_reason_table_has_the_impact_of_each_host_issue():
    sources_by_code = dict(get_code_rows("Reason codes"))
    for code, impact, *_ in find_constructor_calls("HostIssue"):
        # An impact that is computed at run time is not an attribute of the enum.
        if isinstance(impact, ast.Attribute):
            assert re.search(
                f"(host|boot): `{impact.attr.lower()}`", sources_by_code[code.value]
            ), code.value


def test_reason_table_has_the_codes_of_the_guest_tool():
    source = (PROJECT_DIR / "guest-tools/status.c").read_text()
    assert get_documented_codes("guest") == set(re.findall(r'\.reason = "([\w-]+)"', source))
