"""The root command group, and the conversion of errors to exit statuses."""

import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import takewhile

import click
import libvirt

from ..core.errors import EptiError
from ..core.model import ExitStatus
from ..core.output import OutputState, print_json, print_line
from .commands.options import connect_option, json_option

# Command NAME is the function epti.cli.commands.NAME.NAME.
COMMANDS = (
    "audit",
    "bench",
    "check",
    "daemon",
    "dashboard",
    "history",
    "host",
    "metrics",
    "migrate",
    "nova",
    "policy",
    "report",
    "status",
    "survey",
    "top",
)


class LazyGroup(click.Group):
    """A group that imports only the invoked command, to reduce the startup time."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"epti.cli.commands.{cmd_name}"), cmd_name)
        return command


def _handle_version(context: click.Context, _option: click.Parameter, is_given: bool) -> None:
    if is_given and not context.resilient_parsing:
        # Imported lazily, to reduce the startup time of the other commands.
        from .commands.version import print_versions

        print_versions()
        context.exit()


@click.group(
    cls=LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "--version",
    is_flag=True,
    expose_value=False,
    callback=_handle_version,
    help="Show the versions of this command and of the loaded KVM modules, and exit.",
)
@connect_option
@json_option
def epti() -> None:
    """Protect unmodified KVM guests from Meltdown.

    The exit status is 0 for safe, 2 for exposed, 3 for unknown, and 1 for an error.
    """


def _print_error(message: str) -> None:
    first_line, *other_lines = message.split("\n")
    for line in (f"epti: {first_line}", *other_lines):
        print_line(line, stderr=True)


def _get_error_code(error: Exception) -> str:
    if isinstance(error, EptiError):
        return error.code
    return "libvirt" if isinstance(error, libvirt.libvirtError) else "system"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    output_state = OutputState()
    try:
        exit_status = epti.main(arguments, "epti", standalone_mode=False, obj=output_state)
        return int(exit_status or ExitStatus.SAFE)
    except click.ClickException as error:
        # By default click exits with status 2, which would equal ExitStatus.EXPOSED.
        error.show()
        message, error_code = error.format_message(), "usage"
    except click.Abort:
        message = error_code = "interrupted"
        _print_error(message)
    except (EptiError, libvirt.libvirtError, OSError) as error:
        message, error_code = str(error), _get_error_code(error)
        _print_error(message)
    # click does not process --json if the command line has a syntax error.
    is_json = "--json" in takewhile(lambda argument: argument != "--", arguments)
    if is_json and not output_state.has_reported_error:
        print_json({"error": message, "error_code": error_code})
    return ExitStatus.ERROR
