"""Test the commands status, policy, check, audit and top, with libvirt's test driver."""

import json
import re
import threading

import libvirt
import pytest
from eptilab.paths import PROJECT_DIR
from fake_host import CPU_SYSFS, build_domain_xml, build_hostdev_xml
from fake_libvirt import STOCK_KVM_STATS, build_kvm_stats
from support.policy_xml import build_meltdown_xml, build_policy_xml

from epti.cli import man_page
from epti.core.domain_xml import DomainConfig
from epti.core.model import Reason, ToolReason
from epti.core.reasons import EXPLANATIONS
from epti.status import activity, assessment
from epti.system import tracing
from epti.system.local_host import SECURE_BOOT_VARIABLE
from epti.virt.client import is_local_uri

pytestmark = pytest.mark.usefixtures("fake_libvirt")

INACTIVE_XML_FLAG = libvirt.VIR_DOMAIN_XML_INACTIVE


def parse_rows(text):
    return [re.split(r"  +", line) for line in text.splitlines()]


def parse_reports(result):
    return {domain["name"]: domain for domain in json.loads(result.out)["hosts"][0]["domains"]}


def test_status_lists_requested_and_effective_modes(fake_host, fake_libvirt, epti):
    fake_host.write_file(f"{CPU_SYSFS}/smt/active", "1")
    fake_libvirt.start_domain(
        "web", build_meltdown_xml("require"), kvm_stats=build_kvm_stats(policy="require")
    )
    fake_libvirt.start_domain(
        "db", build_meltdown_xml("force"), kvm_stats=build_kvm_stats(managed=0)
    )
    fake_libvirt.define_domain("inactive")
    result = epti("status")
    mds_and_dma_cells = ["exposed (shared-siblings)", "not-needed (no-devices)"]
    assert parse_rows(result.out)[1:4] == [
        ["db", "force", "auto", "protected", *mds_and_dma_cells, "stock"],
        ["web", "require", "require", "protected", *mds_and_dma_cells, "epti"],
        [""],
    ]
    assert "db: meltdown differs from the requested value (stock-qemu)" in result.out
    assert "Not covered: Spectre; L1TF" in result.out
    assert result.status == 2
    assert epti("status", "--only", "meltdown", "--all").status == 0
    assert epti("status", "inactive").status == 3


def test_status_of_one_domain_explains_its_reason_codes(fake_libvirt, epti):
    fake_libvirt.start_domain(
        "web",
        build_policy_xml("<mds mode='clear'/>"),
        kvm_stats=build_kvm_stats("exposed", "guest-la57"),
    )
    output = epti("status", "web").out
    assert EXPLANATIONS[Reason.GUEST_LA57] in output
    assert ["mds", "clear", "metadata", "auto"] in parse_rows(output)
    assert "mds differs from the requested value (host-wide-only)" in output


SMT_ON_FILE = (f"{CPU_SYSFS}/smt/active", "1")
SMT_OFF_FILE = (f"{CPU_SYSFS}/smt/active", "0")


@pytest.mark.parametrize(
    ("host_file", "kvm_stats", "expected_finding"),
    [
        (SMT_OFF_FILE, build_kvm_stats(), "protected"),
        (SMT_ON_FILE, build_kvm_stats(), "exposed (shared-siblings)"),
        (
            SMT_ON_FILE,
            build_kvm_stats(mds=("not-needed", "guest-clears")),
            "exposed (shared-siblings)",
        ),
        (
            SMT_ON_FILE,
            build_kvm_stats(mds=("not-needed", "cpu-not-affected")),
            "not-needed (cpu-not-affected)",
        ),
        (SMT_ON_FILE, build_kvm_stats(mds=("exposed", "no-microcode")), "exposed (no-microcode)"),
        (SMT_OFF_FILE, build_kvm_stats(mds=("unknown", "guest-kpti")), "unknown (guest-kpti)"),
        (SMT_OFF_FILE, {}, "unknown (unreadable)"),
        (SMT_OFF_FILE, STOCK_KVM_STATS, "exposed (no-modules)"),
        (("/proc/cpuinfo", "flags : vmx"), STOCK_KVM_STATS, "exposed (no-microcode)"),
        (
            (f"{CPU_SYSFS}/vulnerabilities/mds", "Not affected"),
            STOCK_KVM_STATS,
            "not-needed (cpu-not-affected)",
        ),
    ],
)
def test_mds_finding_combines_kvm_statistics_and_host_files(
    fake_host, fake_libvirt, epti, host_file, kvm_stats, expected_finding
):
    fake_host.write_file(*host_file)
    fake_libvirt.start_domain("web", kvm_stats=kvm_stats)
    assert parse_rows(epti("status").out)[1][4] == expected_finding


def test_status_of_a_missing_domain_is_an_error(epti):
    result = epti("status", "missing")
    assert (result.status, result.err) == (1, "epti: no domain 'missing' on test:///default\n")


def test_status_shows_an_invalid_policy_as_invalid(fake_libvirt, epti):
    fake_libvirt.start_domain("web", build_meltdown_xml("requrie"))
    output = epti("status").out
    assert parse_rows(output)[1][:3] == ["web", "invalid", "auto"]
    assert "unknown value 'requrie'" in output


def test_stock_kvm_reports_exposed_and_drift_from_require(fake_libvirt, epti):
    fake_libvirt.start_domain("web", build_meltdown_xml("require"), kvm_stats=STOCK_KVM_STATS)
    web_domain = parse_reports(epti("status", "--json"))["web"]
    assert web_domain["meltdown"] == {"state": "exposed", "reason": "no-modules"}
    assert web_domain["drift"] == {"meltdown": "no-modules"}


def test_status_escapes_control_characters_in_domain_names(fake_libvirt, epti):
    fake_libvirt.start_domain("a\x9b31m[red]")
    assert r"a\x9b31m[red]" in epti("status").out


@pytest.mark.parametrize(("no_color", "expected_coloured"), [("", True), ("1", False)])
def test_no_color_variable_disables_table_colours(
    fake_libvirt, epti, monkeypatch, no_color, expected_coloured
):
    fake_libvirt.start_domain("web")
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr("click.utils.should_strip_ansi", lambda *_: False)
    assert ("\x1b[" in epti("status").out) == expected_coloured


@pytest.mark.parametrize(
    "command", ["status --timeout", "top -d", "policy set web --mds off --wait --timeout"]
)
def test_time_options_reject_nan(epti, command):
    result = epti(*command.split(), "nan")
    assert (result.status, "not a number of seconds" in result.err) == (1, True)


def test_status_reports_other_hosts_if_one_is_unreachable(fake_libvirt, epti, tmp_path):
    fake_libvirt.start_domain("web")
    unreachable_uri = f"test://{tmp_path}/absent.xml"
    result = epti("status", "--only", "meltdown", "-c", "test:///default", "-c", unreachable_uri)
    assert parse_rows(result.out)[1][:2] == ["test:///default", "web"]
    assert f"{unreachable_uri}: unknown: cannot connect" in result.out
    assert result.status == 3


def test_status_does_not_block_on_a_migrating_or_hung_domain(fake_libvirt, epti, monkeypatch):
    incoming_stats = {"state.state": 3, "state.reason": libvirt.VIR_DOMAIN_PAUSED_MIGRATION}
    fake_libvirt.start_domain("incoming", kvm_stats=incoming_stats)
    fake_libvirt.start_domain("hung")
    fake_libvirt.start_domain("web")
    release_event, queried_names, get_xml = threading.Event(), [], libvirt.virDomain.XMLDesc

    def get_xml_blocking(domain, flags=0):
        queried_names.append(domain.name())
        if domain.name() == "hung":
            release_event.wait(600)
        return get_xml(domain, flags)

    monkeypatch.setattr(libvirt.virDomain, "XMLDesc", get_xml_blocking)
    try:
        reports = parse_reports(epti("status", "--json"))
    finally:
        release_event.set()
    assert "incoming" not in queried_names
    assert reports["incoming"]["meltdown"] == reports["hung"]["dma"]
    assert reports["hung"]["dma"] == {"state": "unknown", "reason": "unreadable"}
    assert reports["web"]["dma"]["state"] == "not-needed"


@pytest.mark.parametrize(
    ("uri", "expected_is_local"),
    [
        ("qemu:///system", True),
        ("qemu+unix:///system", True),
        ("qemu+ssh://host/system", False),
        ("qemu+ext:///system?command=tunnel", False),
        ("qemu+unix:///system?socket=/tmp/tunnel", False),
        ("an-alias", False),
        ("qemu://[broken/system", False),
    ],
)
def test_is_local_uri_accepts_only_direct_local_connections(uri, expected_is_local):
    assert is_local_uri(uri) == expected_is_local


def test_record_is_valid_only_for_its_host_domain_id_and_policy(fake_host, fake_libvirt):
    web_domain = fake_libvirt.start_domain("web", build_meltdown_xml("force"))
    domain_config = DomainConfig.from_xml(web_domain.XMLDesc())
    expected_assessment = assessment.assess_domain(domain_config, fake_host.create_local_host())
    assessment.write_record(web_domain, domain_config, "host-a", expected_assessment)
    xml = web_domain.XMLDesc()
    assert assessment.read_record(DomainConfig.from_xml(xml), "host-a") == expected_assessment
    assert assessment.read_record(DomainConfig.from_xml(xml), "host-b") is None
    for old_text, new_text in (
        (f"id='{web_domain.ID()}'", "id='999'"),
        ('"force"', '"x"'),
        ('"mds":', ""),
    ):
        assert (
            assessment.read_record(DomainConfig.from_xml(xml.replace(old_text, new_text)), "host-a")
            is None
        )


def test_policy_show_prints_the_source_of_each_setting(fake_host, fake_libvirt, epti):
    fake_host.write_config("minimum.meltdown = 'require'\n[[rule]]\nname = 'w*'\nsmt = 'share'")
    fake_libvirt.define_domain("web", build_meltdown_xml("off"))
    assert parse_rows(epti("policy", "show", "web").out)[1:] == [
        ["meltdown", "require", "minimum, overriding off from metadata"],
        ["mds", "auto", "built-in"],
        ["smt", "share", "rule 1"],
        ["passthrough", "allow", "built-in"],
        ["offload", "off", "built-in"],
        ["exemptions", "deny", "built-in"],
    ]


def test_policy_show_ignores_local_config_for_a_remote_host(fake_host, fake_libvirt, epti):
    fake_host.write_config("minimum.meltdown = 'require'")
    fake_libvirt.define_domain("web", build_meltdown_xml("off"))
    fake_libvirt.simulate_remote_host()
    result = epti("policy", "show", "web")
    assert parse_rows(result.out)[:2] == [["SETTING", "IN METADATA"], ["meltdown", "off"]]
    assert result.status == 3


def get_metadata_policy(epti, *options):
    return json.loads(epti("policy", "show", "web", "--json", *options).out)["metadata"]


def test_policy_set_changes_only_the_specified_settings(fake_libvirt, epti):
    fake_libvirt.start_domain("web", build_policy_xml("<mds mode='off'/><meltdown mode='off'/>"))
    listed_options = ("--passthrough", "listed", "--device", "0000:AF:00.0")
    assert epti("policy", "set", "web", "--mds", "inherit", *listed_options).status == 0
    assert epti("policy", "set", "web", "--meltdown", "force").status == 0
    assert get_metadata_policy(epti) == {
        "meltdown": "force",
        "passthrough": "listed",
        "devices": ["0000:af:00.0"],
    }
    assert get_metadata_policy(epti, "--config") == {"meltdown": "off", "mds": "off", "devices": []}


def test_only_reset_replaces_an_invalid_policy(fake_libvirt, epti):
    web_domain = fake_libvirt.define_domain("web", "<epti:policy xmlns:epti='urn:epti:polcy:1'/>")
    assert "--reset" in epti("policy", "set", "web", "--meltdown", "off").err
    assert epti("policy", "set", "web", "--reset", "--meltdown", "off").status == 0
    assert get_metadata_policy(epti) == {"meltdown": "off", "devices": []}
    assert epti("policy", "set", "web", "--reset").status == 0
    assert "epti" not in web_domain.XMLDesc()


@pytest.mark.parametrize(
    ("kvm_stats", "options", "expected_message"),
    [
        (
            build_kvm_stats(managed=0),
            "--meltdown require",
            "cannot be applied to the guest (stock-qemu)",
        ),
        (STOCK_KVM_STATS, "--meltdown require", "cannot be applied to the guest (no-modules)"),
        (build_kvm_stats("exposed", "guest-32bit"), "--meltdown require", "would pause the guest"),
        (build_kvm_stats(), "--passthrough deny", "refuses 0000:03:00.0"),
    ],
)
def test_policy_set_rejects_an_unsatisfiable_policy_without_force(
    fake_libvirt, epti, kvm_stats, options, expected_message
):
    web_domain = fake_libvirt.start_domain("web", devices=build_hostdev_xml(3), kvm_stats=kvm_stats)
    command = ("policy", "set", "web", "--live", "--config", *options.split())
    result = epti(*command)
    assert result.status == 1
    assert expected_message in result.err
    assert "epti" not in web_domain.XMLDesc() + web_domain.XMLDesc(INACTIVE_XML_FLAG)
    assert epti(*command, "--force").status == 0
    assert "epti" in web_domain.XMLDesc()


def test_policy_set_wait_reports_the_drift_reason_on_timeout(fake_libvirt, epti):
    fake_libvirt.start_domain("web")
    command = ("policy", "set", "web", "--meltdown", "force", "--wait", "--timeout", "0")
    result = epti(*command)
    assert result.status == 1
    assert "is stored, but is not in effect (not-applied)" in result.err
    fake_libvirt.stats["web"] = build_kvm_stats(policy="force")
    assert epti(*command).out.endswith("web: protected\n")


def test_validate_accepts_each_xml_form_and_rejects_an_unknown_mode(epti, tmp_path):
    xml_path = tmp_path / "a.xml"
    for xml in (
        build_domain_xml(build_meltdown_xml("off")),
        build_domain_xml(build_meltdown_xml("off"), build_hostdev_xml(3).replace("0x03", "03")),
        f"<metadata>{build_meltdown_xml('off')}</metadata>",
        build_meltdown_xml("off"),
        "<policy><mds smt='auto'/></policy>",
    ):
        xml_path.write_bytes(f"\ufeff<?xml version='1.0'?>\r\n{xml}\r\n".encode())
        assert epti("policy", "validate", xml_path).out == f"{xml_path}: valid\n"
    xml_path.write_text(build_meltdown_xml("of"))
    result = epti("policy", "validate", xml_path)
    assert result.status == 1
    assert f"{xml_path}: metadata: policy/meltdown/@mode: unknown value 'of'" in result.err


@pytest.mark.parametrize("arguments", [["epti.toml.dpkg-new"], ["--host-config", "candidate"]])
def test_validate_parses_config_with_another_file_name_as_toml(epti, tmp_path, arguments):
    *options, file_name = arguments
    (tmp_path / file_name).write_text("minimum.meltdown = 'require'")
    assert epti("policy", "validate", *options, tmp_path / file_name).out.endswith(
        f"{file_name}: valid\n"
    )


def test_packaged_config_and_missing_config_set_no_policy(epti):
    for config_paths in ([PROJECT_DIR / "host/epti.toml"], []):
        assert epti("policy", "validate", *config_paths).out.endswith("valid, and sets no policy\n")


def test_validate_all_previews_a_rollout(fake_libvirt, epti, tmp_path):
    fake_libvirt.start_domain("web")
    fake_libvirt.start_domain("old", kvm_stats=build_kvm_stats("exposed", "guest-32bit"))
    fake_libvirt.define_domain("gpu", devices=build_hostdev_xml(3))
    assert epti("policy", "validate", "--all").status == 0
    candidate_path = tmp_path / "new.toml"
    candidate_path.write_text("[minimum]\nmeltdown = 'require'\npassthrough = 'deny'")
    result = epti("policy", "validate", "--all", "--host-config", candidate_path)
    assert parse_rows(result.out)[1:4] == [
        [
            "gpu",
            "refused",
            "passthrough=deny (minimum) refuses 0000:03:00.0: no device may be assigned",
        ],
        [
            "old",
            "refused",
            "meltdown=require would pause the guest, which is exposed (guest-32bit)",
        ],
        ["web", "admitted"],
    ]
    assert result.status == 1


def test_validate_all_never_reports_admitted_for_a_remote_host(fake_libvirt, epti):
    fake_libvirt.define_domain("web")
    fake_libvirt.simulate_remote_host()
    assert epti("policy", "validate", "--all").status == 3
    fake_libvirt.define_domain("typo", build_meltdown_xml("of"))
    assert epti("policy", "validate", "--all").status == 1


def test_validate_all_continues_after_an_unreachable_host(fake_libvirt, epti, tmp_path):
    fake_libvirt.define_domain("web")
    unreachable_uri = f"test://{tmp_path}/absent.xml"
    result = epti("policy", "validate", "--all", "-c", unreachable_uri, "-c", "test:///default")
    assert parse_rows(result.out)[1] == ["test:///default", "web", "admitted"]
    assert (result.status, f"{unreachable_uri}: unknown: cannot connect" in result.out) == (3, True)


def test_check_reports_the_issues_of_a_host_without_epti(fake_host, epti):
    fake_host.use_stock_modules()
    fake_host.write_file(f"{CPU_SYSFS}/smt/active", "1")
    fake_host.write_file("/sys/firmware/efi/efivars/" + SECURE_BOOT_VARIABLE, "\x06\0\0\0\x01")
    fake_host.write_config("defaults = 1")
    result = epti("check", "--json")
    (host_check,) = json.loads(result.out)["hosts"]
    issue_codes = {issue["code"] for issue in host_check["lacks"]}
    assert issue_codes >= {"smt-on", "signatures-enforced", "no-daemon", "bad-config", "no-modules"}
    assert all(issue["remedy"] for issue in host_check["lacks"])
    assert result.status == 2
    assert "This host is not ready." in epti("check").out


def test_check_of_an_unreachable_host_exits_with_status_3(epti, tmp_path):
    assert epti("check", "-c", f"test://{tmp_path}/absent.xml").status == 3


def test_audit_prints_the_debugfs_audit_of_the_domain(fake_host, fake_libvirt, epti):
    fake_libvirt.start_domain("web")
    assert "requires root" in epti("audit", "web").err
    fake_host.write_file("/run/libvirt/qemu/web.pid", "42")
    fake_host.write_file("/sys/kernel/debug/kvm/421-9/epti_audit", "translates all unprotected\n")
    assert "has no views" in epti("audit", "web").out
    fake_host.write_file(
        "/sys/kernel/debug/kvm/42-9/epti_audit",
        "repairs 2\ntranslates 0xfffffe0000001000 gdt\nexecutable 0x1e00000 patched\n",
    )
    output = epti("audit", "web").out
    assert ["0xfffffe0000001000", "gdt", "the guest's descriptors"] in parse_rows(output)
    assert "kernel view: 1 patched" in output


def test_top_omits_unreadable_rates(fake_libvirt, epti):
    fake_libvirt.start_domain(
        "web", kvm_stats=build_kvm_stats() | {"vcpu.0.exits.sum": 5, "vcpu.1.exits.sum": 7}
    )
    assert parse_rows(epti("top", "-d", "0.1").out)[1] == ["web", "protected", "0", *"-----"]


def test_os_error_is_reported_without_a_traceback(fake_host, epti):
    fake_host.write_file(f"{tracing.TRACEFS}/events/kvm_epti/enable", "0")
    result = epti("top", "-d", "0.1")
    assert result.status == 1
    assert re.fullmatch(r"epti: .*No such file .*/instances/epti-top-\d+'\n", result.err)


def test_rate_is_counter_delta_per_second_and_omitted_after_reset():
    def compute_rates(*exit_counts):
        samples = (
            activity.Sample("web", None, time_seconds, {"exits": exit_count})
            for time_seconds, exit_count in zip((1, 3), exit_counts, strict=True)
        )
        return activity.compute_activity("uri", "uuid", *samples).per_second

    assert compute_rates(100, 400) == {"exits": 150}
    assert compute_rates(100, 4) == {}


def test_trace_sites_are_attributed_to_domains_by_thread_id():
    line_template = (
        " CPU 0/KVM-{}  [001] ..... 7.5: kvm_epti_slow_entry: vcpu 0 rip 0x10 address 0x20\n"
    )
    sites = tracing.count_sites(line_template.format(7) * 2 + line_template.format(8), {"7": "web"})
    assert sites == {tracing.TraceSite("web", "slow_entry", "0x10", "0x20"): 2}


def test_every_reason_has_an_explanation():
    assert set(EXPLANATIONS) == {*Reason, *ToolReason}


def test_shell_completion_lists_matching_domains(fake_libvirt, epti, monkeypatch, capsys):
    for name in ("web-1", "web-2", "db"):
        fake_libvirt.define_domain(name)
    monkeypatch.setenv("_EPTI_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "epti policy show we")
    monkeypatch.setenv("COMP_CWORD", "3")
    with pytest.raises(SystemExit):
        epti()
    assert capsys.readouterr().out.split() == ["plain,web-1", "plain,web-2"]


def test_man_page_lists_commands_and_options():
    page = man_page.render_man_page()
    assert r".SS \&epti policy set [OPTIONS] DOMAIN" in page
    assert r"\-\-meltdown [off|auto|force|require|inherit]" in page
