"""The commands `lab/run host` and `lab/run guest`."""

import argparse
import shlex
import time
from contextlib import AbstractContextManager, suppress

from . import bochs
from .agent import Agent
from .arguments import parse_existing_file, parse_positive_int
from .builders import kernels, programs
from .errors import LabError
from .guest import Guest, GuestConfig, start_guest
from .host import Host, HostConfig, emulated_host
from .kvm_modules import KVM_CHOICES
from .native_host import open_native_host
from .terminal import run_interactive_shell, write_stderr, write_stdout

JOB_TIMEOUT_SECONDS = 300
REPORT_TIMEOUT_SECONDS = 60


def add_job_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("command", nargs="*", help="a program and its arguments, or one shell command")
    add_argument("-f", "--file", type=parse_existing_file, action="append", default=[],
        help="copy FILE to the job's directory; a .c file is compiled first")  # fmt: skip
    add_argument(
        "--timeout",
        type=parse_positive_int,
        help=f"timeout in seconds, including boots ({JOB_TIMEOUT_SECONDS})",
    )

    add_argument = parser.add_argument_group("host").add_argument
    add_argument(
        "--cpu", default=HostConfig.model, help=f"{', '.join(bochs.MODELS)} or a model of Bochs"
    )
    add_argument("--cpus", type=parse_positive_int, default=HostConfig.cpus)
    add_argument("--md-clear", action="store_true", help="enable the MD_CLEAR microcode feature")
    add_argument("--hypervisor-bit", action="store_true", help="set CPUID.1:ECX[31], as in a VM")
    add_argument(
        "--host-memory", type=parse_positive_int, default=HostConfig.memory_mib, metavar="MIB"
    )
    add_argument(
        "--host-append", default="", metavar="ARGS", help="additional host kernel arguments"
    )
    add_argument("--kvm", choices=KVM_CHOICES, default=HostConfig.kvm, help="the modules to load")
    add_argument("-p", "--param", action="append", default=[], metavar="NAME=VALUE",
        help="a parameter of kvm_intel, or kvm.NAME=VALUE")  # fmt: skip
    add_argument(
        "--native", action="store_true", help="use this machine and the KVM that it has loaded"
    )


def add_guest_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("guest").add_argument
    add_argument("-k", "--kernel", default=GuestConfig.kernel,
        help=f"{', '.join(kernels.DEBIAN_KERNELS)} or a file (%(default)s)")  # fmt: skip
    add_argument("-a", "--append", default=GuestConfig.append, metavar="ARGS",
        help="kernel arguments (%(default)s)")  # fmt: skip
    add_argument("--vcpus", type=parse_positive_int, default=GuestConfig.vcpus)
    add_argument("--memory", type=parse_positive_int, default=GuestConfig.memory_mib, metavar="MIB")
    add_argument(
        "--module", action="append", default=[], help="load a module of the guest's kernel"
    )
    add_argument(
        "--qemu", type=shlex.split, default=[], metavar="=ARGS", help="additional QEMU arguments"
    )
    add_argument("--stats", action="store_true", help="print KVM's statistics at the end")
    add_argument(
        "--before", metavar="COMMAND", help="run COMMAND in the host before the guest boots"
    )
    add_argument(
        "--after", metavar="COMMAND", help="run COMMAND in the host at the end, also after a hang"
    )


def open_host(args: argparse.Namespace) -> AbstractContextManager[Host]:
    config = HostConfig(
        args.cpu,
        args.cpus,
        args.host_memory,
        args.kvm,
        tuple(args.param),
        args.host_append,
        args.md_clear,
        args.hypervisor_bit,
    )
    timeout = args.timeout or (JOB_TIMEOUT_SECONDS if args.command else float("inf"))
    if not args.native:
        return emulated_host(config, timeout)
    if config != HostConfig():
        raise LabError("--native cannot be combined with another host option")
    return open_native_host(timeout)


def run_job(machine: Agent, command: list[str]) -> int:
    """Run `command` in `machine`, and return its exit status.

    If `command` is empty, run an interactive shell.
    """
    if not command:
        return run_interactive_shell(machine)
    command_line = command[0] if len(command) == 1 else shlex.join(command)
    process = machine.start(command_line, stdout=write_stdout, stderr=write_stderr)
    process.close_stdin()
    return process.wait(float("inf"), check=False).status


def run_host_job(args: argparse.Namespace) -> int:
    files = [programs.prepare_job_file(file) for file in args.file]
    with open_host(args) as host:
        for file in files:
            host.put(file)
        return run_job(host, args.command)


def run_guest_job(args: argparse.Namespace) -> int:
    config = GuestConfig(
        args.kernel, args.append, args.vcpus, args.memory, args.qemu, args.file, args.module
    )
    # Report an invalid kernel, module or program before the host boots.
    config.build_initrd()
    with open_host(args) as host:
        if args.before and (exit_status := run_job(host, [args.before])):
            raise LabError(f"--before command `{args.before}` exited with status {exit_status}")
        with start_guest(host, config) as guest:
            try:
                guest.wait_until_ready(float("inf"))
                return run_job(guest, args.command)
            finally:
                print_final_report(guest, args)


def print_final_report(guest: Guest, args: argparse.Namespace) -> None:
    """Run the --after command and print the --stats, even if the job has timed out."""
    guest.host.deadline = max(guest.host.deadline, time.monotonic() + REPORT_TIMEOUT_SECONDS)
    with suppress(LabError):
        if args.after:
            run_job(guest.host, [args.after])
        if args.stats and guest.disconnect_reason is None:
            for name, value in sorted(guest.stats().items()):
                if value or name.startswith("epti_"):
                    print(f"{name:32}{value}")
