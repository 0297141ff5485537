"""`make demo`: compare one guest without protection, with KPTI and with EPTI in three modes."""

from dataclasses import dataclass

from . import bochs
from .abi import Status
from .builders import guest_tools, kernels
from .errors import LabError
from .guest import GuestConfig, booted_guest, parse_counters
from .host import Host, HostConfig, emulated_host
from .process import print_progress

KERNEL_NAME = "6.12"
CPU_MODEL = "skylake"
# KVM enforces offload from the value of the MSR, so Debian's QEMU can request it.
OFFLOAD_ARGUMENTS = ("-cpu", "host,-vmx,+arch-capabilities,+rdctl-no,x-force-features=on")

ROW_FORMAT = "{:<16}{:<16}{:<12}{:>22}{:>26}"

EXPLANATION = """\
Guest: Debian's unmodified {release}. An unprivileged process tries to
read a secret in kernel memory, then every page of the kernel's image, direct map, vmalloc
and vmemmap.

Offload:  the guest has its default command line. Its CPU reports immunity to Meltdown, so
          it leaves KPTI off, and EPTI protects it.
Exempt:   root in the guest has exempted this process, so it can read the kernel. It
          executes no VMFUNC; its added instructions are the guest's, for its I/O bitmap.
          Every other process stays isolated.

Real:     KVM with EPTI, Debian 13's kernel and QEMU, and the guest.
Emulated: the Intel CPU (Bochs, {model}). It does not speculate, so an oracle
          models Meltdown: it reads whatever the page tables and the EPT translate.
          Instruction counts are modelled, and are not times. Nothing ran on real hardware.
"""


@dataclass(frozen=True)
class Scenario:
    title: str
    epti_mode: str
    kernel_arguments: str
    expected_leak: bool
    offload: bool = False
    exempt: bool = False


SCENARIOS = (
    Scenario("no protection", epti_mode="off", kernel_arguments="pti=off", expected_leak=True),
    Scenario("KPTI", epti_mode="off", kernel_arguments="pti=on", expected_leak=False),
    Scenario("EPTI", epti_mode="auto", kernel_arguments="pti=off", expected_leak=False),
    Scenario(
        "EPTI, offload", epti_mode="auto", kernel_arguments="", expected_leak=False, offload=True
    ),
    Scenario(
        "EPTI, exempt",
        epti_mode="auto",
        kernel_arguments="pti=off",
        expected_leak=True,
        exempt=True,
    ),
)


@dataclass(frozen=True)
class ScenarioResult:
    leaked: bool
    exposed_page_count: int
    instruction_count: int
    status: Status


def run_scenario(host: Host, scenario: Scenario) -> ScenarioResult:
    print_progress(
        f"{scenario.title}: booting a guest with '{scenario.kernel_arguments}'"
        f" under epti={scenario.epti_mode}"
    )
    host.set_parameters(
        epti=scenario.epti_mode, epti_exemptions="allow" if scenario.exempt else "deny"
    )
    config = GuestConfig(
        KERNEL_NAME,
        scenario.kernel_arguments,
        qemu_arguments=OFFLOAD_ARGUMENTS if scenario.offload else (),
        files=[guest_tools.build_program()] if scenario.exempt else (),
    )
    launcher = "epti-guest run --exempt --" if scenario.exempt else ""
    with booted_guest(host, config) as guest:

        def run_probe(arguments: str) -> dict[str, int]:
            return parse_counters(guest.run(f"{launcher} probe {arguments}").stdout)

        secret_address = guest.probe("plant")["address"]
        result = ScenarioResult(
            leaked=bool(run_probe(f"read {secret_address}")["leaked"]),
            exposed_page_count=run_probe("sweep")["kernel"],
            instruction_count=run_probe("count syscall")["ticks"],
            status=Status.from_stats(guest.stats()),
        )
        if bool(offload_mask := guest.stats()["epti_offload"]) != scenario.offload:
            raise LabError(
                f"scenario '{scenario.title}': epti_offload={offload_mask}; see {host.directory}"
            )
        return result


def format_table(results: dict[Scenario, ScenarioResult]) -> str:
    baseline_instruction_count = results[SCENARIOS[0]].instruction_count
    lines = [
        ROW_FORMAT.format(
            "", "KVM reports", "secret", "kernel pages exposed", "instructions per syscall"
        )
    ]
    for scenario, result in results.items():
        lines.append(
            ROW_FORMAT.format(
                scenario.title,
                result.status.state if scenario.epti_mode != "off" else "(epti=off)",
                "LEAKED" if result.leaked else "hidden",
                f"{result.exposed_page_count:,}",
                f"{result.instruction_count:,}"
                f" ({result.instruction_count - baseline_instruction_count:+,})",
            )
        )
    return "\n".join(lines)


def run_demo() -> None:
    kernel_release = kernels.find_kernel(KERNEL_NAME).image.name.removeprefix("vmlinuz-")
    with emulated_host(HostConfig(CPU_MODEL)) as host:
        results = {scenario: run_scenario(host, scenario) for scenario in SCENARIOS}
    print(f"\n{format_table(results)}\n")
    print(EXPLANATION.format(release=kernel_release, model=bochs.MODELS[CPU_MODEL]), end="")
    for scenario, result in results.items():
        if result.leaked != scenario.expected_leak:
            raise LabError(
                f"scenario '{scenario.title}': leaked={result.leaked}, expected"
                f" {scenario.expected_leak}; see {host.directory}"
            )
