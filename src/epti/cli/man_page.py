"""Print the man page, generated from the commands' help texts: `python3 -m epti.cli.man_page`."""

import inspect
from collections.abc import Iterator

import click

from .. import __version__
from .entry_point import epti

FILE_DESCRIPTIONS = {
    "/etc/epti/epti.toml": "The host's defaults, rules and minimum.",
    "/etc/libvirt/hooks/qemu.d/epti": "The hook that applies a policy when a domain starts.",
    "/run/epti/UUID": "A running domain's policy, for its QEMU.",
}


def _escape_roff(text: str) -> str:
    """Return `text` as one line that roff cannot parse as a request."""
    return r"\&" + " ".join(text.split()).replace("\\", r"\e").replace("-", r"\-")


def _format_entry(term: str, text: str) -> list[str]:
    return [".TP", rf"\fB{_escape_roff(term)}\fR", _escape_roff(text)]


def _format_description(context: click.Context) -> Iterator[str]:
    for paragraph in inspect.cleandoc(context.command.help or "").split("\n\n"):
        yield from (".PP", _escape_roff(paragraph.replace("\b", "")))
    for parameter in context.command.params:
        if help_record := parameter.get_help_record(context):
            yield from _format_entry(*help_record)


def _format_usage(context: click.Context) -> str:
    return _escape_roff(
        " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
    )


def _format_commands(parent_context: click.Context, group: click.Group) -> Iterator[str]:
    for command_name in group.list_commands(parent_context):
        command = group.get_command(parent_context, command_name)
        assert command
        context = click.Context(command, parent_context, command_name)
        if isinstance(command, click.Group):
            yield from _format_commands(context, command)
        elif not command.hidden:
            yield f".SS {_format_usage(context)}"
            yield from _format_description(context)


def render_man_page() -> str:
    root_context = click.Context(epti, info_name="epti")
    lines = [
        f'.TH EPTI 1 "" "EPTI {__version__}"',
        ".SH NAME",
        r"epti \- protect unmodified KVM guests from Meltdown",
        ".SH SYNOPSIS",
        _format_usage(root_context),
        ".SH DESCRIPTION",
        *_format_description(root_context),
        ".SH COMMANDS",
        *_format_commands(root_context, epti),
        ".SH FILES",
        *(line for entry in FILE_DESCRIPTIONS.items() for line in _format_entry(*entry)),
        ".SH SEE ALSO",
        ".BR virsh (1)",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_man_page())
