"""Test the policy comparison and the rule warnings of `epti policy validate --all`."""

import json
import re

import libvirt
import pytest
from fake_libvirt import build_kvm_stats, build_qemu_stats, set_policy
from support.policy_xml import build_meltdown_xml

FINANCE_ID = "8f1d5c0a6b7e4d2f9a3c1e5b7d9f0a24"
SALES_ID = "1" * 32


def format_nova_metadata(project="finance", project_id=FINANCE_ID, flavor_id=None):
    """Return Nova metadata, in which `project` and `flavor_id` are omitted if they are None.

    Nova omits a project that has no name. Nova before version 32 omits the flavor ID.
    """
    project_xml = f"<project uuid='{project_id}'>{project}</project>" if project else ""
    id_attribute = f"id='{flavor_id}'" if flavor_id else ""
    return (
        "<instance xmlns='http://openstack.org/xmlns/libvirt/nova/1.1'><name>billing</name>"
        f"<flavor name='m1.large' {id_attribute}/><owner>{project_xml}</owner></instance>"
    )


@pytest.fixture
def validate_config(fake_libvirt, epti, tmp_path):
    def run_validate(config_text, *options):
        (tmp_path / "new.toml").write_text(config_text)
        return epti("policy", "validate", "--all", "--host-config", tmp_path / "new.toml", *options)

    return run_validate


@pytest.fixture
def get_warnings(validate_config):
    def get_rule_warnings(selectors):
        result = validate_config(f"[[rule]]\n{selectors}\nmds = 'clear'", "--json")
        (host_result,) = json.loads(result.out)["hosts"]
        return {warning["code"]: warning["message"] for warning in host_result["warnings"]}

    return get_rule_warnings


def parse_policy_table(result):
    return [re.split(r"  +", line) for line in result.out.split("\n\n")[1].splitlines()[1:]]


def test_each_rule_without_a_match_produces_a_warning(fake_libvirt, validate_config):
    fake_libvirt.start_domain("web", format_nova_metadata())
    fake_libvirt.define_domain("db")
    selectors = [
        f"project = '{SALES_ID}'",
        "name = 'db'",
        f"name = 'db'\nproject = '{FINANCE_ID}'",
        "name = ['w*', 'bd']",
        f"name = {list('abcdefg')}",
    ]
    result = validate_config(
        "".join(f"[[rule]]\n{selector}\nmds = 'clear'\n" for selector in selectors)
    )
    assert result.out.split("\n\n")[2].splitlines() == [
        f"rule 1: matches no domain: no domain has the project '{SALES_ID}'",
        "rule 3: matches no domain: no single domain matches the selectors name and project",
        "rule 4: no domain has the name 'bd'",
        "rule 5: matches no domain: no domain has the name 'a', 'b', 'c', 'd', 'e' and 2 more",
    ]
    assert result.status == 0


def test_misspelled_project_produces_a_warning(fake_libvirt, get_warnings):
    fake_libvirt.start_domain("web", format_nova_metadata())
    warnings = get_warnings("project = 'finanse'")
    assert list(warnings) == ["no-match", "project-name"]
    assert "'finanse'" in warnings["no-match"]


@pytest.mark.parametrize("recorded_name", ["N/A", "accounting"])
def test_project_name_selector_warns_of_stale_names(fake_libvirt, get_warnings, recorded_name):
    fake_libvirt.start_domain("new", format_nova_metadata())
    fake_libvirt.start_domain("old", format_nova_metadata(recorded_name))
    fake_libvirt.start_domain("other", format_nova_metadata("N/A", SALES_ID))
    warnings = get_warnings("project = 'finance'")
    assert warnings["project-name"].endswith(f"use the ID '{FINANCE_ID}'")
    assert warnings["stale-project-name"] == (
        f"does not match 'old' of the project '{FINANCE_ID}', whose name in that metadata is"
        f" '{recorded_name}'"
    )
    assert get_warnings(f"project = '{FINANCE_ID}'") == {}
    assert get_warnings(f"project = ['finance', '{FINANCE_ID}']") == {}


def test_flavor_id_selector_warns_of_instances_without_flavor_id(fake_libvirt, get_warnings):
    fake_libvirt.start_domain("new", format_nova_metadata(flavor_id="4"))
    assert get_warnings("flavor = '4'") == {}
    fake_libvirt.start_domain("old", format_nova_metadata())
    assert "'4' cannot match 'old'" in get_warnings("flavor = '4'")["no-flavor-id"]
    assert get_warnings("flavor = 'm1.large'") == {}
    assert get_warnings("flavor = ['4', 'm1.large']") == {}


@pytest.mark.parametrize(
    ("metadata", "selector", "expected_code"),
    [
        ("", "flavor = 'm1.large'", "no-nova-metadata"),
        (format_nova_metadata(project=None), f"project = '{FINANCE_ID}'", "no-project"),
        (format_nova_metadata(), "name = 'bill*'", "display-name"),
    ],
)
def test_ineffective_selector_produces_a_warning(
    fake_libvirt, get_warnings, metadata, selector, expected_code
):
    fake_libvirt.start_domain("instance-0000002a", metadata)
    assert list(get_warnings(selector)) == ["no-match", expected_code]


def test_preview_compares_the_current_and_candidate_policies(
    fake_host, fake_libvirt, validate_config
):
    listed_template = "[defaults]\npassthrough = 'listed'\ndevices = '0000:0{}:00.0'\n"
    fake_host.write_config(listed_template.format(3))
    fake_libvirt.define_domain("db", build_meltdown_xml("off"))
    set_policy(fake_libvirt.start_domain("web"), "<mds mode='off'/>")
    fake_libvirt.stats["web"] = build_kvm_stats() | {"vm.epti_mds_policy.cur": 0}
    candidate_config = listed_template.format(4) + "[[rule]]\nname = '*'\nmeltdown = 'force'"
    expected_devices_cell = "listed[0000:03:00.0] -> listed[0000:04:00.0] (defaults)"
    table_rows = parse_policy_table(validate_config(candidate_config))
    assert [row[:5] for row in table_rows] == [
        ["db", "config", "off", "auto", "auto"],
        ["web", "live", "auto -> force (rule 1)", "off", "auto"],
        ["web", "config", "auto -> force (rule 1)", "auto", "auto"],
    ]
    assert table_rows[0][5] == expected_devices_cell
    (host_result,) = json.loads(validate_config(candidate_config, "--json").out)["hosts"]
    live_comparison = host_result["domains"][1]["policies"][0]
    assert [live_comparison[key]["meltdown"]["value"] for key in ("before", "after")] == [
        "auto",
        "force",
    ]


def test_edited_installed_config_is_compared_with_effective_settings(fake_host, fake_libvirt, epti):
    fake_libvirt.start_domain("web", kvm_stats=build_kvm_stats() | build_qemu_stats())
    result = epti("policy", "validate", "--all")
    assert parse_policy_table(result) == [
        ["web", "live,config", "auto", "auto", "auto", "allow", "off", "deny"]
    ]
    fake_host.write_config("[minimum]\nmeltdown = 'require'\npassthrough = 'deny'")
    assert parse_policy_table(epti("policy", "validate", "--all")) == [
        [
            "web",
            "live",
            "auto -> require (minimum)",
            "auto",
            "auto",
            "allow -> deny (minimum)",
            "off",
            "deny",
        ],
        ["web", "config", "require", "auto", "auto", "deny", "off", "deny"],
    ]


def test_invalid_installed_config_does_not_block_its_replacement(
    fake_host, fake_libvirt, validate_config
):
    fake_host.write_config("invalid")
    fake_libvirt.define_domain("web")
    result = validate_config("defaults.meltdown = 'force'")
    assert parse_policy_table(result)[0][2] == "unknown -> force (defaults)"
    assert result.status == 0


@pytest.mark.parametrize("kvm_stats", [build_kvm_stats("exposed", "policy-off", "off"), {}])
def test_require_is_not_admitted_without_a_detection_result(
    fake_libvirt, validate_config, kvm_stats
):
    fake_libvirt.start_domain("web", kvm_stats=kvm_stats)
    assert validate_config("minimum.meltdown = 'auto'").status == 0
    result = validate_config("minimum.meltdown = 'require'")
    assert (result.status, "would pause the guest" in result.out) == (3, True)


def test_warnings_list_the_domains_whose_xml_was_not_read(fake_libvirt, validate_config):
    paused_stats = {"state.state": 3, "state.reason": libvirt.VIR_DOMAIN_PAUSED_MIGRATION}
    fake_libvirt.start_domain("web", kvm_stats=paused_stats)
    result = validate_config("[[rule]]\nname = 'web'\nmds = 'clear'")
    assert (result.status, "not matched against web (XML" in result.out) == (3, True)


def test_rules_of_a_remote_host_are_reported_as_unchecked(fake_libvirt, epti):
    fake_libvirt.simulate_remote_host()
    assert "the rules were not checked" in epti("policy", "validate", "--all").out


def test_unparsable_xml_of_one_domain_does_not_affect_others(fake_libvirt, epti):
    fake_libvirt.start_domain("web")
    # libvirt limits the depth of the policy element only. The domain's XML is two levels deeper.
    set_policy(fake_libvirt.start_domain("deep"), "<a>" * 254 + "</a>" * 254)
    result = epti("policy", "validate", "--all")
    assert re.search(r"deep +refused +.*not well-formed.*\nweb +admitted", result.out)
    status_output = epti("status").out
    assert re.search(r"deep +invalid +auto +protected.*\nweb +auto +auto +protected", status_output)
