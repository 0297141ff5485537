"""The lab/run command."""

import argparse
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from . import dashboard, demo, lint
from .builders import (
    bench_image,
    calibrate,
    debian,
    debs,
    guest_tools,
    kernels,
    modules,
    qemu_binary,
    survey_library,
)
from .errors import LabError, LabTimeoutError
from .guest import GuestConfig
from .jobs import add_guest_options, add_job_options, run_guest_job, run_host_job
from .process import print_progress

# These exit statuses equal those of timeout(1).
EXIT_TIMEOUT = 124
EXIT_LAB_FAILED = 125
EXIT_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lab/run", description="See docs/lab.md.")
    subparsers = parser.add_subparsers(required=True)

    host_parser = subparsers.add_parser("host", help="run a command in the host, or a shell")
    add_job_options(host_parser)
    host_parser.set_defaults(action=run_host_job)

    guest_parser = subparsers.add_parser("guest", help="run a command in a guest, or a shell")
    add_job_options(guest_parser)
    add_guest_options(guest_parser)
    guest_parser.set_defaults(action=run_guest_job)

    subparsers.add_parser("modules", help="build build/modules").set_defaults(action=build_modules)
    subparsers.add_parser("qemu", help="build build/qemu").set_defaults(action=build_qemu)
    subparsers.add_parser("debs", help="build build/debs").set_defaults(action=build_debs)
    guest_tools_parser = subparsers.add_parser("guest-tools", help="build build/guest-tools")
    guest_tools_parser.set_defaults(action=build_guest_tools)
    survey_parser = subparsers.add_parser("survey-library", help="build build/survey")
    survey_parser.set_defaults(action=build_survey_library)
    calibrate_parser = subparsers.add_parser("calibrate", help="build build/calibrate")
    calibrate_parser.set_defaults(action=build_calibrate)
    image_parser = subparsers.add_parser("bench-image", help="build build/bench-image")
    image_parser.add_argument(
        "--kernel", choices=kernels.DEBIAN_KERNELS, default=GuestConfig.kernel
    )
    image_parser.set_defaults(action=build_bench_image)
    subparsers.add_parser("demo", help="show a leak and its prevention").set_defaults(
        action=run_demo
    )
    dashboard_parser = subparsers.add_parser(
        "dashboard", help="serve the dashboard for demo guests"
    )
    dashboard_parser.add_argument("--listen", default="8784", metavar="[HOST:]PORT")
    dashboard_parser.set_defaults(action=run_dashboard)
    subparsers.add_parser("lint", help="lint C and shell").set_defaults(action=run_lint)

    tool_parser = subparsers.add_parser(
        "tool", help="run a program of the lab's Debian root on this machine"
    )
    tool_parser.add_argument("program")
    tool_parser.add_argument("arguments", nargs=argparse.REMAINDER)
    tool_parser.set_defaults(action=run_tool)
    return parser


def build_modules(_args: argparse.Namespace) -> int:
    print_progress(
        f"the modules for {debian.get_kernel_release()} are in {modules.build_all_modules()}"
    )
    return 0


def build_qemu(_args: argparse.Namespace) -> int:
    print_progress(f"QEMU is in {qemu_binary.build_qemu()}")
    return 0


def build_debs(_args: argparse.Namespace) -> int:
    print_progress(f"the packages are in {debs.build_packages()}")
    return 0


def build_bench_image(args: argparse.Namespace) -> int:
    print_progress(f"the image for `epti bench` is {bench_image.publish_image(args.kernel)}")
    return 0


def build_survey_library(_args: argparse.Namespace) -> int:
    print_progress(f"the survey library is {survey_library.publish_library()}")
    return 0


def build_guest_tools(_args: argparse.Namespace) -> int:
    print_progress(f"epti-guest is {guest_tools.publish_program()}")
    return 0


def build_calibrate(_args: argparse.Namespace) -> int:
    print_progress(f"epti-calibrate is {calibrate.publish_program()}")
    return 0


def run_demo(_args: argparse.Namespace) -> int:
    demo.run_demo()
    return 0


def run_dashboard(args: argparse.Namespace) -> int:
    with suppress(KeyboardInterrupt):
        dashboard.serve_dashboard(args.listen)
    return 0


def run_lint(_args: argparse.Namespace) -> int:
    return 0 if lint.run_linters() else 1


def run_tool(args: argparse.Namespace) -> int:
    working_directory = Path.cwd()
    command = debian.wrap_command(
        args.program, *args.arguments, shared_paths=[working_directory], cwd=working_directory
    )
    return subprocess.run(command, check=False).returncode


def main() -> int:
    args = build_parser().parse_args()
    try:
        return int(args.action(args))
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
        return EXIT_TIMEOUT if isinstance(error, LabTimeoutError) else EXIT_LAB_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
