"""Check every code block of the manual: its commands, policies, Python and C."""

import ast
import inspect
import re
import runpy
import shlex
import sys
from argparse import ArgumentParser
from pathlib import Path

import click
import pytest
from eptilab import cli as lab_cli
from manual_pages import PAGES, PROJECT_DIR, parse_page

from epti.cli import main

# Commands that this module cannot parse. Maps a command prefix to (glob of the test file that runs
# the command, regular expression that matches the call in that file).
COMMANDS_FROM_TESTS = {
    "epti-guest cost": ("guest-tools/test_epti_guest.py", r'"cost"'),
    "epti-guest run --exempt": ("e2e/test_exemption.py", r"epti-guest run --exempt"),
    "epti-guest selftest": ("e2e/test_guest_tools.py", r"selftest"),
    "epti-guest status": ("e2e/test_guest_tools.py", r"epti-guest status"),
    "pip install epti-*.whl": ("tools/test_pip.py", r"epti-\*\.whl"),
    "pip install git+file://": ("tools/test_pip.py", r"git\+file://"),
    "pip wheel --no-deps": ("tools/test_pip.py", r'"wheel",\s+"--no-deps"'),
    "sed s/^/operations /": ("tools/test_report.py", r"ssh-keygen\|sed"),
    "ssh-keygen": ("tools/test_report.py", r"ssh-keygen\|sed"),
    "virsh attach-device gpu": ("e2e/test_libvirt_devices.py", r"attach-device gpu"),
    "virsh metadata web urn:epti:policy:1 --key epti --live --set": (
        "**/*.py",
        r"metadata \{\w+\} \{NAMESPACE\} --key epti --live --set",
    ),
    "virsh resume": ("e2e/test_libvirt_policy.py", r'virsh\("resume '),
}
BENCH_SCRIPTS = {
    "bench": "bench/matrix.py",
    "bench-dashboard": "bench/dashboard.py",
    "bench-exits": "bench/exits.py",
    "bench-migration": "bench/migration/run.py",
}


class ArgumentsParsedError(Exception):
    """Raised to stop a script after it has parsed its arguments."""


def get_blocks(*languages):
    """Return (page, heading, text) for each fenced block in one of `languages`."""
    return [
        (page_path, heading, token.content)
        for page_path in PAGES
        for heading, token in parse_page(page_path)
        if token.type == "fence" and token.info in languages
    ]


def get_block_parameters(*languages):
    blocks = get_blocks(*languages)
    assert blocks, f"the manual has no block in the languages {languages}"
    return [
        pytest.param(block_text, id=f"{page_path.name}:{heading}")
        for page_path, heading, block_text in blocks
    ]


def get_shell_commands():
    """Return a test parameter for each command of an indented block or a `console` block."""
    lines = [
        (page_path, heading, line)
        for page_path in PAGES
        for heading, token in parse_page(page_path)
        if token.type == "code_block"
        for line in token.content.replace("\\\n", "").splitlines()
    ]
    lines += [
        (page_path, heading, line)
        for page_path, heading, block_text in get_blocks("console")
        for line in re.findall(r"^\$ (.*)", block_text, re.MULTILINE)
    ]
    return [
        pytest.param(
            page_path, heading, command, id=f"{page_path.name}:{' '.join(command.split())}"
        )
        for page_path, heading, line in lines
        for command in line.split(" && ")
    ]


def get_inline_commands(program):
    """Return the distinct code spans that are a command line of `program`."""
    code_spans = {
        token.content
        for page_path in PAGES
        for _, token in parse_page(page_path)
        if token.type == "code_inline"
    }
    return sorted(span for span in code_spans if span.startswith(f"{program} "))


def split_command(command):
    """Return the program and arguments of `command`, without `sudo` and environment variables."""
    words = shlex.split(command, comments=True)
    while re.fullmatch(r"sudo|[A-Z_]+=.*", words[0]):
        words.pop(0)
    return words


def is_run_by_package_tests(page_path, heading):
    """Return whether tests/packages runs the commands in the section `heading` of `page_path`."""
    return page_path.name == "operator.md" and any(
        f'("{heading}")' in path.read_text()
        for path in (PROJECT_DIR / "tests/packages").glob("*.py")
    )


class CommandChecker:
    """Checks a command line with the program's own parser, and does not run the command."""

    def __init__(self, monkeypatch, capsys):
        self.monkeypatch, self.capsys = monkeypatch, capsys

    def get_epti_error(self, arguments):
        """Return the usage error of `epti` for `arguments`, or None."""
        self.monkeypatch.setattr(click.Command, "invoke", lambda _command, _context: None)
        # The parser requires input files to exist.
        for argument in arguments:
            if re.fullmatch(r"[\w-]+\.(json|toml|xml)", argument):
                Path(argument).touch()
        Path("hosts.txt").write_text("qemu+ssh://a/system\n")
        exit_status = main(arguments)
        error = self.capsys.readouterr().err
        return error if exit_status else None

    def check_lab_arguments(self, arguments):
        lab_cli.build_parser().parse_args(arguments)
        if arguments[:2] == ["tool", "python3"]:
            assert (PROJECT_DIR / arguments[2]).is_file()

    def check_script_arguments(self, script_path, arguments):
        parse_arguments = ArgumentParser.parse_args

        def parse_and_stop(parser):
            parse_arguments(parser)
            raise ArgumentsParsedError

        self.monkeypatch.setattr(ArgumentParser, "parse_args", parse_and_stop)
        self.monkeypatch.setattr(sys, "argv", [script_path, *arguments])
        self.monkeypatch.syspath_prepend((PROJECT_DIR / script_path).parent)
        with pytest.raises(ArgumentsParsedError):
            runpy.run_path(str(PROJECT_DIR / script_path), run_name="__main__")

    def check_pytest_arguments(self, arguments):
        paths = [argument for argument in arguments if argument.startswith("tests/")]
        assert paths, f"no test path in {arguments}"
        assert [path for path in paths if not (PROJECT_DIR / path).exists()] == []

    def check_make_arguments(self, arguments):
        target, *assignments = arguments
        makefile = (PROJECT_DIR / "Makefile").read_text()
        recipe_match = re.search(rf"^{target}:.*(\n\t.*)+", makefile, re.MULTILINE)
        assert recipe_match, f"the Makefile has no target {target!r}"
        for variable_name, value in (assignment.split("=", 1) for assignment in assignments):
            assert f"$({variable_name})" in recipe_match[0], (
                f"target {target!r} ignores the variable {variable_name}"
            )
            if variable_name == "PYTEST":
                self.check_pytest_arguments(shlex.split(value))
            elif target in BENCH_SCRIPTS:
                self.check_script_arguments(BENCH_SCRIPTS[target], shlex.split(value))
            else:
                self.check_lab_arguments([target, *shlex.split(value)])

    def check_command_from_test(self, command):
        matching_prefixes = [prefix for prefix in COMMANDS_FROM_TESTS if command.startswith(prefix)]
        assert matching_prefixes, f"no parser checks and no test runs {command!r}"
        path_glob, pattern = COMMANDS_FROM_TESTS[matching_prefixes[0]]
        paths = set((PROJECT_DIR / "tests").glob(path_glob)) - {Path(__file__)}
        assert any(re.search(pattern, path.read_text()) for path in paths), (
            f"tests/{path_glob} does not match {pattern!r}"
        )

    def check_command(self, command):
        match split_command(command):
            case ["epti", *arguments]:
                assert self.get_epti_error(arguments) is None
            case ["lab/run", *arguments]:
                self.check_lab_arguments(arguments)
            case ["make", *arguments]:
                self.check_make_arguments(arguments)
            case ["build/venv/bin/pytest", *arguments]:
                self.check_pytest_arguments(arguments)
            case ["python3", script_path, *arguments]:
                self.check_script_arguments(script_path, arguments)
            case words:
                self.check_command_from_test(" ".join(words))


@pytest.fixture
def checker(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    return CommandChecker(monkeypatch, capsys)


@pytest.mark.parametrize(("page_path", "heading", "command"), get_shell_commands())
def test_command_parses_or_is_run_by_a_test(checker, page_path, heading, command):
    if command.startswith("epti ") or not is_run_by_package_tests(page_path, heading):
        checker.check_command(command)


@pytest.mark.parametrize("command", get_inline_commands("epti"))
def test_inline_epti_command_parses_except_for_omitted_arguments(checker, command):
    error = checker.get_epti_error(split_command(command)[1:])
    assert error is None or re.search(r"Error: Missing (argument|option)", error)


@pytest.mark.parametrize("command", get_inline_commands("make"))
def test_inline_make_command_is_valid(checker, command):
    checker.check_command(command)


@pytest.mark.parametrize(
    "command",
    [
        "epti state",
        "epti policy set web --meltdown on",
        "epti migrate web",
        "lab/run guest --kernal 6.1",
        "make tests",
        "make demo BENCH=--full",
        "make bench BENCH=--fast",
        "make test PYTEST=tests/missing",
        "virsh undefine web",
    ],
)
def test_invalid_command_is_rejected(checker, command):
    with pytest.raises((AssertionError, SystemExit)):
        checker.check_command(command)


def test_commands_are_in_no_unchecked_block():
    assert get_blocks("sh", "bash", "shell") == []


@pytest.mark.parametrize("language", ["toml", "xml"])
def test_policy_examples_are_valid(epti, tmp_path, language):
    path = tmp_path / f"example.{language}"
    blocks = get_blocks(language)
    assert blocks
    for page_path, heading, block_text in blocks:
        path.write_text(block_text)
        result = epti("policy", "validate", path)
        assert result.status == 0, f"{page_path.name}: {heading}: {result.err}"


@pytest.mark.parametrize("block_text", get_block_parameters("python"))
def test_python_example_matches_the_lab_api(block_text):
    nodes = list(ast.walk(ast.parse(block_text)))
    import_nodes = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    namespace = {}
    exec(compile(ast.Module(import_nodes, []), "example", "exec"), namespace)
    lab_source = "".join(path.read_text() for path in (PROJECT_DIR / "lab/eptilab").glob("*.py"))
    for node in nodes:
        if isinstance(node, ast.Call) and (function := namespace.get(ast.unparse(node.func))):
            inspect.signature(function).bind(
                *node.args, **{keyword.arg: 0 for keyword in node.keywords}
            )
        elif isinstance(node, ast.Attribute):
            assert re.search(rf"\b{node.attr}\b", lab_source), ast.unparse(node)


def parse_struct_members(source, struct_name):
    """Return (type, declarator) for each member of the C struct `struct_name` in `source`."""
    source = re.sub(r"/\*.*?\*/", "", source, flags=re.DOTALL)
    body = re.search(rf"struct {struct_name} {{(.*?)}};", source, re.DOTALL)[1]
    return [
        (type_name, declarator.strip())
        for type_name, declarators in re.findall(r"(\w+)\s+([^;]+);", body)
        for declarator in declarators.split(",")
    ]


@pytest.mark.parametrize("block_text", get_block_parameters("c"))
def test_struct_matches_the_abi_header(block_text):
    struct_name = re.match(r"struct (\w+)", block_text)[1]
    header = (PROJECT_DIR / "kvm/eptI/abi.h").read_text()
    assert parse_struct_members(block_text, struct_name) == parse_struct_members(
        header, struct_name
    )
