"""Run flat multiboot images as kvm-unit-tests does, in the lab's host."""

import configparser
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from eptilab.builders import debian, programs
from eptilab.cache import lock_path
from eptilab.errors import LabError
from eptilab.host import Host
from eptilab.paths import BUILD_DIR
from eptilab.process import run_command

TEST_DIRECTORY = Path(__file__).parent
IMAGE_DIRECTORY = BUILD_DIR / "kvm-unit"

PARAMETER_DIRECTORY = "/sys/module/kvm_intel/parameters/"
DEFAULT_PARAMETERS = {
    "epti_tracking": "auto",
    "epti_trampolines": "Y",
    "epti_mds": "auto",
    "epti_exemptions": "deny",
}
# In emulated seconds, as `timeout` in unittests.cfg
DEFAULT_TIMEOUT_SECONDS = 60
# Upper bound of the wall-clock seconds per emulated second.
SLOWDOWN_FACTOR = 10

# QEMU's exit status after the guest writes 0 to isa-debug-exit.
STATUS_PASS = 1
STATUS_TIMEOUT = 124

QEMU_COMMAND = (
    "qemu-system-x86_64 -accel kvm -nodefaults -display none -no-reboot -serial stdio"
    " -device pc-testdev -device isa-debug-exit,iobase=0xf4,iosize=4"
)


@dataclass(frozen=True)
class Case:
    """A section of a unittests.cfg."""

    name: str
    image: Path
    smp: str
    qemu_arguments: tuple[str, ...]
    checks: dict[str, str]
    groups: tuple[str, ...]
    timeout_seconds: int


@dataclass(frozen=True)
class QemuResult:
    status: int
    output: str

    def get_lines(self, *prefixes: str) -> list[str]:
        return [line.strip() for line in self.output.splitlines() if line.startswith(prefixes)]


def read_cases(config_path: Path, image_directory: Path) -> list[Case]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        # Upstream has values in triple quotes, which span several lines.
        text = re.sub(
            r'"""(.*?)"""',
            lambda match: match[1].replace("\\\n", " ").replace("\n", " "),
            config_path.read_text(),
            flags=re.DOTALL,
        )
        parser.read_string(text, str(config_path))
    except (OSError, configparser.Error) as error:
        raise LabError(f"cannot read test configuration {config_path}: {error}") from error

    def parse_case(name: str, section: configparser.SectionProxy) -> Case:
        arguments = shlex.split(section.get("extra_params", section.get("qemu_params", "")))
        if "test_args" in section:
            arguments += ["-append", " ".join(shlex.split(section["test_args"]))]
        return Case(
            name,
            image_directory / section["file"],
            section.get("smp", "1").replace("$MAX_SMP", "2"),
            tuple(arguments),
            dict(check.split("=", 1) for check in section.get("check", "").split()),
            tuple(section.get("groups", "").split()),
            int(section.get("timeout", str(DEFAULT_TIMEOUT_SECONDS)).rstrip("s")),
        )

    return [parse_case(name, parser[name]) for name in parser.sections()]


def build_images() -> None:
    with lock_path(IMAGE_DIRECTORY):
        run_command(debian.wrap_command("make", "-s", "-C", TEST_DIRECTORY, f"O={IMAGE_DIRECTORY}"))


def run_qemu(host: Host, case: Case, *arguments: str, launcher: str = "") -> QemuResult:
    """Run `case` in QEMU on `host`. `arguments` override those of the case."""
    image = host.put_once(case.image)
    options = shlex.join(["-kernel", image, "-smp", case.smp, *case.qemu_arguments, *arguments])
    command = f"timeout {case.timeout_seconds} {launcher} {QEMU_COMMAND} {options} 2>&1"
    result = host.run(command, timeout=case.timeout_seconds * SLOWDOWN_FACTOR, check=False)
    return QemuResult(result.status, result.stdout)


def run_guest(host: Host, case: Case, policy: str, cpu_model: str = "host") -> QemuResult:
    """Set the module parameters in `case.checks` and epti=`policy`, then run `case`."""
    checks = {path.removeprefix(PARAMETER_DIRECTORY): value for path, value in case.checks.items()}
    host.set_parameters(**{**DEFAULT_PARAMETERS, **checks, "epti": policy})

    arguments = ["-cpu", cpu_model, "-m", "32", "-bios", "qboot.rom"]
    if policy == "off":
        guest_arguments = case.qemu_arguments[-1:] if "-append" in case.qemu_arguments else ()
        arguments += ["-append", " ".join(["control", *guest_arguments])]
    proxy = host.put_once(
        programs.build_program("qemu_proxy", TEST_DIRECTORY / "host/qemu_proxy.c")
    )
    return run_qemu(host, case, *arguments, launcher=proxy)
