"""`epti survey` on stock KVM, against KVM's verdict for the same guests under EPTI."""

import json
import re
from itertools import pairwise

import pytest
import runner
from eptilab.abi import get_enum_names
from eptilab.builders import survey_library
from eptilab.guest import GuestConfig
from eptilab.libvirt_host import Domain, format_domain_xml, running_libvirt
from eptilab.polling import wait_until
from support.cpu_buffers import NO_VERW_ARGUMENTS

from epti.survey.library import DEFAULT_PATH

pytestmark = [pytest.mark.full, pytest.mark.parametrize("host", ["skylake"], indirect=True)]

PROTECTED = "protected none"
HAS_KPTI = "not-needed guest-kpti"

# The kernel, its arguments, the Meltdown and MDS verdicts, and whether it needs each protection.
LINUX_GUESTS = {
    "no-mitigation": ("6.12", f"pti=off {NO_VERW_ARGUMENTS}", (PROTECTED, PROTECTED), (True, True)),
    "verw": ("6.1", "pti=off", (PROTECTED, PROTECTED), (True, False)),
    "kpti": ("6.12", f"pti=on {NO_VERW_ARGUMENTS}", (HAS_KPTI, PROTECTED), (False, True)),
    "kpti-verw": ("5.10", "pti=on", (HAS_KPTI, "not-needed guest-clears"), (False, False)),
}
# The image in tests/kvm-unit, its arguments, and the Meltdown and MDS verdicts.
BARE_METAL_GUESTS = {
    "recursive": ("unsupported", "recursive", ("exposed recursive-tables",) * 2),
    "low-idt": ("unsupported", "low-idt", ("exposed kernel-in-lower-half",) * 2),
    "user-pages": ("unsupported", "user-pages", ("exposed kernel-on-user-pages",) * 2),
    "call-gate": ("unsupported", "call-gate", ("exposed call-gates",) * 2),
    "32bit": ("unsupported32", "", ("exposed guest-32bit",) * 2),
    "32bit-kpti": ("unsupported32", "kpti", (HAS_KPTI, "exposed guest-kpti")),
}

TRACING_DIRECTORY = "/sys/kernel/tracing"
# The guest whose survey reads the most pages: it is searched for a VERW.
TRACED_GUEST = "kpti"
# In emulated time, which has 400 million instructions a second.
MAX_INTERRUPTION_SECONDS = 0.003


@pytest.fixture(scope="module")
def host_options():
    return {"md_clear": True}


def define_bare_metal_domain(libvirt, name, image_name, arguments):
    image = libvirt.host.put_once(runner.IMAGE_DIRECTORY / f"{image_name}.flat")
    boot_xml = f"<kernel>/job/{image}</kernel><cmdline>{arguments}</cmdline>"
    config = GuestConfig(memory_mib=32)
    libvirt.write_file("domain.xml", format_domain_xml(name, config, "", "", boot_xml))
    libvirt.virsh("define domain.xml")
    return Domain(libvirt, name, config)


def run_bare_metal_guest(domain):
    """Run the guest until its final loop, and pause it there to save the emulator's time."""
    console_path = f"{domain.uuid}.console"
    domain.libvirt.host.run(f"rm -f {console_path}")
    domain.libvirt.virsh(f"start {domain.uuid}")
    wait_until(lambda: "SUMMARY" in domain.read_console(), f"the end of {console_path}")
    domain.libvirt.virsh(f"suspend {domain.uuid}")


def get_kvm_verdicts(domain):
    stats = domain.stats()
    return tuple(
        " ".join(get_enum_names(field)[stats[f"{prefix}_{field}"]] for field in ("state", "reason"))
        for prefix in ("epti", "epti_mds")
    )


def start_tracing_interruptions(host, domain_name):
    """Trace each exit of the domain's vCPU to QEMU, and each return."""
    # The host has one CPU, so QEMU needs priority over the survey to behave as on a real host.
    host.run(
        f"set -e; pid=$(cat /run/libvirt/qemu/{domain_name}.pid); chrt --all-tasks --fifo -p 1 $pid"
        f"; cd {TRACING_DIRECTORY}; ls /proc/$pid/task > set_event_pid"
        "; echo 1 > events/kvm/kvm_fpu/enable"
    )


def read_interruption_seconds(host):
    host.run(f"echo 0 > {TRACING_DIRECTORY}/events/kvm/kvm_fpu/enable")
    trace = host.run(f"grep -o '[0-9.]*: kvm_fpu.*' {TRACING_DIRECTORY}/trace", check=False).stdout
    return [
        float(end_time) - float(start_time)
        for (start_time, event), (end_time, _) in pairwise(
            re.findall(r"(.*): kvm_fpu: (\w+)", trace)
        )
        if event == "unload"
    ]


def test_each_prediction_equals_the_verdict_under_epti(host):
    runner.build_images()
    host.load_kvm("stock")
    host.run(f"install -D {host.put(survey_library.build_library())} {DEFAULT_PATH}")
    with running_libvirt(host) as libvirt:
        linux_domains = {
            name: libvirt.define_linux_domain(name, GuestConfig(kernel, arguments, memory_mib=128))
            for name, (kernel, arguments, *_) in LINUX_GUESTS.items()
        }
        bare_metal_domains = {
            name: define_bare_metal_domain(libvirt, name, image_name, arguments)
            for name, (image_name, arguments, _) in BARE_METAL_GUESTS.items()
        }
        try:
            for domain in bare_metal_domains.values():
                run_bare_metal_guest(domain)
            for domain in linux_domains.values():
                domain.boot()

            start_tracing_interruptions(host, TRACED_GUEST)
            result = libvirt.epti("survey --json")
            interruption_seconds = read_interruption_seconds(host)
            print(result.stdout, result.stderr, sorted(interruption_seconds))
            taint_text = libvirt.virsh(f"dominfo {TRACED_GUEST}").stdout

            for name in linux_domains:
                libvirt.virsh(f"managedsave {name}")
            for name in bare_metal_domains:
                libvirt.virsh(f"destroy {name}")
            host.load_kvm("epti")

            kvm_verdicts = {}
            for name, domain in linux_domains.items():
                libvirt.virsh(f"start {name}")
                # The verdict is final once processes have run on the fast path.
                domain.run("sleep 1; echo | probe repeat syscall 100")
                kvm_verdicts[name] = get_kvm_verdicts(domain)
                domain.remove()
            # These guests run no more user code in their final loop, so they boot again.
            for name, domain in bare_metal_domains.items():
                run_bare_metal_guest(domain)
                kvm_verdicts[name] = get_kvm_verdicts(domain)
        finally:
            domain_names = [*linux_domains, *bare_metal_domains]
            libvirt.virsh(repr("; ".join(f"destroy {name}" for name in domain_names)), check=False)

    (host_object,) = json.loads(result.stdout)["hosts"]
    predictions = {
        guest["name"]: (guest["meltdown"], guest["mds"]) for guest in host_object["domains"]
    }
    assert kvm_verdicts == {
        name: guest[2] for name, guest in (LINUX_GUESTS | BARE_METAL_GUESTS).items()
    }
    assert kvm_verdicts == {
        name: tuple("{state} {reason}".format(**prediction) for prediction in pair)
        for name, pair in predictions.items()
    }
    for name, (*_, expected_needs) in LINUX_GUESTS.items():
        needs = tuple(prediction["needs_protection"] for prediction in predictions[name])
        assert needs == expected_needs, name

    assert result.status == 2
    assert "custom-monitor" in result.stderr
    assert "tainted: custom monitor" in taint_text
    assert len(interruption_seconds) > 20
    assert max(interruption_seconds) < MAX_INTERRUPTION_SECONDS
