"""`epti check`, the dashboard's host page and the metrics report the same readiness."""

import itertools
import json
import re

import libvirt
import pytest
from fake_host import MODE_PARAMETER, QEMU_PATH
from fake_libvirt import STOCK_KVM_STATS, URI, build_kvm_stats, build_libvirt_error
from lxml import html
from prometheus_client.parser import text_string_to_metric_families
from support.policy_xml import build_meltdown_xml
from werkzeug.test import Client

from epti.core.domain_xml import DomainConfig
from epti.core.model import HostBits, Status
from epti.host.poller import HostPoller
from epti.status import assessment
from epti.system.local_host import HOOK_PATH, QEMU_CONF_PATH, LocalHost
from epti.virt import probe
from epti.web import metrics
from epti.web.dashboard import pages
from epti.web.dashboard.fleet import Fleet

SUPPORTED_HOST_BITS = (
    HostBits.IOCTLS | HostBits.AFFECTED | HostBits.SUPPORTED | HostBits.VMFUNC | HostBits.MBEC
)
CAPABILITIES_TEMPLATE = """\
<capabilities>
  <host><cpu><arch>x86_64</arch><vendor>Intel</vendor><feature name='md-clear'/>{}</cpu></host>
  <guest><arch name='x86_64'><emulator>{}</emulator><domain type='kvm'/></arch></guest>
</capabilities>
"""
EXIT_STATUSES = {"ready": 0, "not-ready": 2, "unknown": 3}


class SimulatedHost:
    """A KVM host whose new domains, including the probe, get their mode from the real hook."""

    def __init__(self, fake_host, fake_libvirt, epti):
        self.fake_host, self.fake_libvirt, self.epti = fake_host, fake_libvirt, epti
        self.host_bits = SUPPORTED_HOST_BITS
        self.cpu_features = ""
        self.emulator = QEMU_PATH
        fake_host.write_file(HOOK_PATH, "")
        fake_host.get_path(HOOK_PATH).chmod(0o755)
        set_attribute = fake_host.monkeypatch.setattr
        set_attribute("epti.system.local_host.ioctl", lambda *_: self.host_bits)
        set_attribute(libvirt.virConnect, "getCapabilities", lambda _: self.get_capabilities())
        set_attribute(probe, "run_probe", self.run_probe)

    def get_capabilities(self):
        return CAPABILITIES_TEMPLATE.format(self.cpu_features, self.emulator)

    def get_new_vm_stats(self, xml):
        """Return the statistics of a new VM defined by `xml`.

        Raise libvirtError if the hook refuses the VM.
        """
        local_host, uuid = LocalHost(), DomainConfig.from_xml(xml).uuid
        if self.fake_host.get_path(HOOK_PATH).exists() and self.fake_host.run_hook("prepare", xml):
            raise build_libvirt_error("Hook script execution failed")
        if local_host.module_parameter is None:
            return STOCK_KVM_STATS
        is_managed = local_host.is_epti_qemu(self.emulator)
        mode_match = re.search(r"meltdown=(\w+)", self.fake_host.read_policy_file(uuid) or "")
        mode = mode_match[1] if is_managed and mode_match else local_host.module_parameter
        verdict = ("exposed", "policy-off") if mode == "off" else ("protected", "none")
        return build_kvm_stats(*verdict, mode, int(is_managed)) | {
            "vm.epti_host.cur": int(self.host_bits)
        }

    def run_probe(self, connection, _guest=None):
        # defineXML raises libvirtError on a read-only connection, as the real probe does.
        connection.defineXML(xml := self.fake_libvirt.define_domain("probe").XMLDesc()).undefine()
        kvm_stats = {key.split(".")[1]: value for key, value in self.get_new_vm_stats(xml).items()}
        return Status.from_stats(kvm_stats)

    def start_guest(self, name, metadata=""):
        xml = self.fake_libvirt.define_domain(name, metadata).XMLDesc()
        return self.fake_libvirt.start_domain(name, metadata, kvm_stats=self.get_new_vm_stats(xml))

    def write_records(self):
        """Write the host record of each active domain, as the daemon does."""
        connection = self.fake_libvirt.connection
        for domain in connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
            domain_config = DomainConfig.from_xml(domain.XMLDesc())
            domain_assessment = assessment.assess_domain(domain_config, LocalHost())
            assessment.write_record(
                domain, domain_config, connection.getHostname(), domain_assessment
            )

    def run_check(self, *options):
        result = self.epti("check", "--json", *options)
        (host_check,) = json.loads(result.out)["hosts"]
        (state,) = (name for name, status in EXIT_STATUSES.items() if status == result.status)
        return state, {issue["code"] for issue in host_check["lacks"]}

    def read_all_interfaces(self):
        """Return the state and the issue codes from each interface."""
        return {
            "check": self.run_check(),
            "check --read-only": self.run_check("--read-only"),
            "metrics": read_metrics(HostPoller(URI, 60)),
            "dashboard": read_host_page(),
        }

    def assert_readiness(self, expected_state, *expected_codes):
        results_by_interface = self.read_all_interfaces()
        expected_readiness = expected_state, results_by_interface["check"][1]
        assert results_by_interface == dict.fromkeys(results_by_interface, expected_readiness)
        assert expected_readiness[1] - {"no-daemon", "no-mbec"} == set(expected_codes)


def scrape_samples(poller):
    text = Client(metrics.create_application(poller)).get("/metrics").text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def read_metrics(poller):
    samples = [sample for sample in scrape_samples(poller) if sample.value]
    (state,) = (
        sample.labels["state"] for sample in samples if sample.name == "epti_host_readiness"
    )
    return state, {sample.labels["code"] for sample in samples if sample.name == "epti_host_lack"}


def get_host_page():
    fleet = Fleet([URI], 1, 60)
    (key,) = fleet.hosts
    fleet.refresh_host(key)
    return html.fromstring(
        pages.create_application(fleet, ()).test_client().get(f"/hosts/{key}").text
    )


def read_host_page():
    page = get_host_page()
    state = page.xpath("normalize-space(//h1/*[contains(@class, 'badge')])").replace(" ", "-")
    return state, set(page.xpath("//*[@id='readiness']//*[@class='reason']/text()"))


@pytest.fixture
def host(fake_host, fake_libvirt, epti):
    return SimulatedHost(fake_host, fake_libvirt, epti)


POLICY_OFF_READINESS = ("not-ready", "policy-off")
# Maps a case name to (value of kvm_intel.epti, text of epti.toml, expected state and issue codes).
DEFAULT_MODE_CASES = {
    "auto": ("auto", "", ("ready",)),
    "parameter-off": ("off", "", POLICY_OFF_READINESS),
    "defaults-off": ("auto", "[defaults]\nmeltdown = 'off'", POLICY_OFF_READINESS),
    "defaults-override-parameter": ("off", "[defaults]\nmeltdown = 'auto'", ("ready",)),
    "minimum-overrides-parameter": ("off", "[minimum]\nmeltdown = 'auto'", ("ready",)),
}


@pytest.mark.parametrize("host_setup", ["local-empty", "local", "remote", "remote-with-records"])
@pytest.mark.parametrize("case_name", DEFAULT_MODE_CASES)
def test_default_mode_determines_readiness(host, case_name, host_setup):
    parameter_value, config_text, expected_readiness = DEFAULT_MODE_CASES[case_name]
    host.fake_host.write_file(MODE_PARAMETER, parameter_value)
    host.fake_host.write_config(config_text)
    if host_setup != "local-empty":
        host.start_guest("inherits")
        host.start_guest("opts-in", build_meltdown_xml("auto"))
        host.start_guest("opts-out", build_meltdown_xml("off"))
    if host_setup == "remote-with-records":
        host.write_records()
    if host_setup.startswith("remote"):
        host.fake_libvirt.simulate_remote_host()
    host.assert_readiness(*expected_readiness)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("issue_code", ["stock-qemu", "no-hook"])
def test_config_default_is_ignored_without_hook_or_epti_qemu(host, issue_code, is_remote):
    host.fake_host.write_file(MODE_PARAMETER, "off")
    host.fake_host.write_config("[defaults]\nmeltdown = 'auto'")
    if issue_code == "stock-qemu":
        host.fake_host.use_stock_qemu()
    else:
        host.fake_host.get_path(HOOK_PATH).unlink()
    host.start_guest("web")
    host.write_records()
    if is_remote:
        host.fake_libvirt.simulate_remote_host()
    host.assert_readiness(
        *POLICY_OFF_READINESS, *([] if is_remote and issue_code == "no-hook" else [issue_code])
    )


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("initial_mode", "new_mode", "expected_readiness"),
    [("auto", "off", POLICY_OFF_READINESS), ("off", "auto", ("ready",))],
)
def test_readiness_uses_the_current_module_parameter(
    host, initial_mode, new_mode, expected_readiness, is_remote
):
    host.fake_host.write_file(MODE_PARAMETER, initial_mode)
    host.start_guest("web")
    host.fake_host.write_file(MODE_PARAMETER, new_mode)
    host.write_records()
    if is_remote:
        host.fake_libvirt.simulate_remote_host()
    host.assert_readiness(*expected_readiness)


@pytest.mark.parametrize("case_name", DEFAULT_MODE_CASES)
def test_record_provides_the_default_mode_if_no_remote_guest_inherits_it(host, case_name):
    parameter_value, config_text, expected_readiness = DEFAULT_MODE_CASES[case_name]
    host.fake_host.write_file(MODE_PARAMETER, parameter_value)
    host.fake_host.write_config(config_text)
    host.start_guest("opts-in", build_meltdown_xml("require"))
    host.fake_libvirt.simulate_remote_host()
    assert read_metrics(HostPoller(URI, 60)) == ("unknown", {"unverified-policy"})
    host.write_records()
    host.assert_readiness(*expected_readiness)


def test_poller_rechecks_a_remote_host_when_its_guests_change(host):
    host.fake_libvirt.simulate_remote_host()
    poller = HostPoller(URI, 60)
    assert read_metrics(poller) == ("unknown", {"unverified"})
    host.start_guest("old")
    assert read_metrics(poller) == ("ready", set())
    host.fake_host.write_file(MODE_PARAMETER, "off")
    host.start_guest("new")
    assert read_metrics(poller) == ("not-ready", {"policy-off"})


def fail_xml_desc(scoped_monkeypatch, should_fail):
    """Make XMLDesc fail for each domain for which `should_fail(name)` is true."""
    get_xml = libvirt.virDomain.XMLDesc

    def get_xml_or_fail(domain, *flags):
        if should_fail(domain.name()):
            raise build_libvirt_error("Timed out during operation")
        return get_xml(domain, *flags)

    scoped_monkeypatch.setattr(libvirt.virDomain, "XMLDesc", get_xml_or_fail)


@pytest.mark.parametrize("has_record", [False, True])
@pytest.mark.parametrize("first_failing_call", [0, 1])
def test_poller_does_not_cache_a_failed_xml_read(host, monkeypatch, first_failing_call, has_record):
    host.start_guest("web")
    if has_record:
        host.write_records()
    host.fake_libvirt.simulate_remote_host()
    poller, call_indices = HostPoller(URI, 60), itertools.count()
    with monkeypatch.context() as scoped_monkeypatch:
        fail_xml_desc(scoped_monkeypatch, lambda _: next(call_indices) >= first_failing_call)
        poller.poll_host()
    assert read_metrics(poller) == ("ready", set())


def test_older_guest_does_not_replace_an_unreadable_newer_one(host, monkeypatch):
    host.start_guest("old")
    host.fake_host.write_file(MODE_PARAMETER, "off")
    host.start_guest("new")
    host.fake_libvirt.simulate_remote_host()
    poller = HostPoller(URI, 60)
    with monkeypatch.context() as scoped_monkeypatch:
        fail_xml_desc(scoped_monkeypatch, lambda name: name == "new")
        assert read_metrics(poller) == ("unknown", {"unverified-policy"})
        assert host.run_check("--read-only") == ("unknown", {"unverified-policy"})
    assert read_metrics(poller) == ("not-ready", {"policy-off"})


def test_default_that_refuses_every_guest_is_not_ready(host):
    host.fake_host.enable_smt()
    host.fake_host.write_config("[minimum]\nsmt = 'isolate'")
    host.assert_readiness("not-ready", "policy-refused", "smt-on")


def test_refusal_that_depends_on_unreadable_qemu_conf_is_unknown(host):
    host.fake_host.use_stock_qemu()
    host.fake_host.enable_smt(core_scheduling=True)
    host.fake_host.write_config("[minimum]\nsmt = 'isolate'")
    assert host.run_check("--read-only")[0] == "not-ready"
    host.fake_host.deny_read_access(QEMU_CONF_PATH)
    state, issue_codes = host.run_check("--read-only")
    assert (state, "unverified-policy" in issue_codes) == ("unknown", True)


def test_invalid_config_is_not_ready(host):
    host.fake_host.write_config("[")
    host.assert_readiness("not-ready", "bad-config")


def test_stock_modules_are_not_ready(host):
    host.fake_host.use_stock_modules()
    host.assert_readiness("not-ready", "no-modules")


def test_unsupported_host_without_guests_is_not_ready(host):
    host.host_bits &= ~HostBits.SUPPORTED
    host.assert_readiness("not-ready", "host-unsupported")


def test_unaffected_cpu_is_ready_if_the_mode_is_off(host):
    host.host_bits &= ~HostBits.AFFECTED
    host.fake_host.write_file(MODE_PARAMETER, "off")
    host.assert_readiness("ready")


def test_check_uses_the_default_emulator_of_libvirt(host):
    host.emulator = "/usr/local/bin/qemu-system-x86_64"
    host.fake_host.write_file(host.emulator, "\x7fELF")
    host.assert_readiness("ready", "stock-qemu")


def test_unreadable_hook_leaves_a_conflicting_default_unknown(host, monkeypatch):
    host.fake_host.write_file(MODE_PARAMETER, "off")
    host.fake_host.write_config("[defaults]\nmeltdown = 'auto'")
    monkeypatch.setattr(LocalHost, "hook_installed", None)
    state, issue_codes = host.run_check("--read-only")
    assert (state, "unverified-policy" in issue_codes) == ("unknown", True)


def test_failed_probe_is_not_replaced_by_inference(host, monkeypatch):
    def fail_probe(*_):
        raise build_libvirt_error("QEMU exited")

    monkeypatch.setattr(probe, "run_probe", fail_probe)
    state, issue_codes = host.run_check()
    assert (state, "unverified" in issue_codes) == ("unknown", True)


@pytest.mark.parametrize("is_remote", [False, True])
def test_nested_host_is_ready_and_reported_as_protected_slow(host, is_remote):
    host.host_bits |= HostBits.NESTED
    host.start_guest("web")
    if is_remote:
        host.fake_libvirt.simulate_remote_host()
    host.assert_readiness("ready", "nested-host")
    check_output = host.epti("check").out
    assert re.search(r"Host is a VM +yes", check_output)
    assert "protected-slow (nested-host)" in " ".join(check_output.split())
    assert json.loads(host.epti("check", "--json").out)["hosts"][0]["facts"]["nested"] is True
    assert get_host_page().xpath("//dt[.='Host is a VM']/following::dd[1]/text()") == ["yes"]
    facts = {
        sample.labels.get("fact"): sample.value for sample in scrape_samples(HostPoller(URI, 60))
    }
    assert facts["nested"] == 1


@pytest.mark.parametrize("flag_source", ["cpuinfo", "capabilities"])
def test_nested_host_is_recognised_before_the_modules_are_loaded(host, flag_source):
    host.fake_host.use_stock_modules()
    if flag_source == "cpuinfo":
        host.fake_host.write_file("/proc/cpuinfo", "flags\t: vmx md_clear hypervisor\n")
        host.assert_readiness("not-ready", "no-modules", "nested-host")
    else:
        host.cpu_features = "<feature name='hypervisor'/>"
        host.start_guest("web")
        host.fake_libvirt.simulate_remote_host()
        host.assert_readiness("not-ready", "no-modules", "stock-qemu", "nested-host")
