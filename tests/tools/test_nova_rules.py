"""Test the selectors for Nova's metadata, exclusions, and the lookup of Nova's names."""

import json
import random

import pytest
from fake_host import UUID, build_domain_config, build_domain_xml
from nova_xml import PROJECT_ID, build_instance_xml

from epti.core.domain_xml import DomainConfig, find_instance_uuid
from epti.core.errors import EptiError
from epti.policy.config import load_config
from epti.policy.lint import RuleLinter
from epti.policy.resolve import resolve_policy
from epti.policy.rules import Rule, RuleIndex
from epti.policy.settings import Layer, PolicyError
from epti.virt import client, probe

INSTANCE_XML = build_instance_xml(
    "firewall-1",
    extra_specs={"epti:meltdown": "require", "hw:cpu_policy": "dedicated"},
    image_properties={"os_distro": "freebsd"},
)
REQUIRE = "meltdown = 'require'"
PROJECT_RULE = f"project = '{PROJECT_ID}'\n{REQUIRE}\n"


@pytest.fixture
def load_rule(tmp_path):
    def load_rule_text(rule_text):
        (tmp_path / "epti.toml").write_text(f"[[rule]]\n{rule_text}")
        return load_config(tmp_path / "epti.toml")

    return load_rule_text


def resolve_mode(config, metadata=INSTANCE_XML):
    return resolve_policy(build_domain_config(metadata), config, None, None).meltdown.value


@pytest.mark.parametrize(
    ("selectors", "is_matched"),
    [
        ("instance_name = 'firewall-1'", True),
        ("instance_name = ['db', 'fire*']", True),
        ("instance_name = 'web-1'", False),
        ("name = 'firewall-1'", False),
        ("extra_specs = { 'epti:meltdown' = 'require' }", True),
        ("extra_specs.'epti:meltdown' = ['force', 'require']", True),
        ("extra_specs = { 'epti:meltdown' = 'require', 'hw:cpu_policy' = 'shared' }", False),
        ("extra_specs = { 'epti:meltdown' = 'dedicated' }", False),
        ("extra_specs.os_distro = 'freebsd'", False),
        ("image_properties.os_distro = 'freebsd'", True),
        ("image_properties.os_distro = 'free*'", False),
    ],
)
def test_selector_matches_nova_metadata(load_rule, selectors, is_matched):
    config = load_rule(f"{selectors}\n{REQUIRE}")
    assert resolve_mode(config) == ("require" if is_matched else "auto")
    assert resolve_mode(config, metadata="") == "auto"


@pytest.mark.parametrize(
    ("exclusion", "is_excluded"),
    [
        (f"exclude.uuid = '{UUID.upper()}'", True),
        ("exclude = { flavor = '4', name = 'db' }", False),
        ("exclude = [{ name = 'db' }, { flavor = '4' }]", True),
        ("[[rule.exclude]]\nextra_specs.'hw:cpu_policy' = 'dedicated'", True),
        ("trust_tenant = true\nexclude.instance_name = 'firewall-*'", True),
        ("trust_tenant = true\nexclude.image_properties.os_distro = 'openbsd'", False),
        ("exclude = []", False),
    ],
)
def test_exclusion_removes_a_domain_from_its_rule(load_rule, exclusion, is_excluded):
    assert resolve_mode(load_rule(PROJECT_RULE + exclusion)) == (
        "auto" if is_excluded else "require"
    )


def test_rule_index_with_exclusions_matches_a_linear_scan():
    random_generator = random.Random(3)
    selector_names = ["instance_name", "project", "extra_specs.a", "image_properties.a"]
    domain = build_domain_config(build_instance_xml("x", "x", {"a": "x"}, {"a": "x"}))

    def generate_selectors():
        selectors = random_generator.sample(selector_names, random_generator.randint(1, 2))
        return {selector: (random_generator.choice("xy"),) for selector in selectors}

    def is_matched(selectors):
        return set(selectors.values()) == {("x",)}

    for _ in range(300):
        rules = [
            Rule(
                generate_selectors(),
                Layer(f"rule {rule_number}", {"mds": "clear"}),
                [generate_selectors() for _ in range(random_generator.randint(0, 3))],
            )
            for rule_number in range(random_generator.randint(0, 12))
        ]
        expected_rules = [
            rule
            for rule in rules
            if is_matched(rule.selectors) and not any(map(is_matched, rule.exclusions))
        ]
        rule_index = RuleIndex(rules)
        assert rule_index.list_rules(rule_index.match_rules(domain)) == expected_rules
        assert rule_index.find_layers(domain) == [rule.layer for rule in expected_rules[-1:]]


@pytest.mark.parametrize(
    ("rule_text", "expected_message"),
    [
        ("instance_name = 'lab-*'\nmeltdown = 'off'", "`instance_name`.* meltdown=off"),
        ("instance_name = 'lab-*'\nmeltdown = 'force'", "meltdown=force"),
        (f"image_properties.os_type = 'windows'\n{REQUIRE}\nsmt = 'share'", "smt=share"),
        (
            "instance_name = 'gpu'\npassthrough = 'listed'\ndevices = '0000:03:00.0'",
            "passthrough=listed",
        ),
        (PROJECT_RULE + "exclude.instance_name = 'fw'", "`instance_name` in `exclude`"),
        (
            PROJECT_RULE + "exclude = [{ flavor = '4' }, { image_properties.os_distro = 'a' }]",
            "`image_properties` in `exclude`",
        ),
    ],
)
def test_tenant_controlled_weakening_requires_trust_tenant(load_rule, rule_text, expected_message):
    with pytest.raises(PolicyError, match=f"rule 1: a tenant controls .*{expected_message}"):
        load_rule(rule_text)
    assert load_rule(f"{rule_text}\ntrust_tenant = true").rules[0].trust_tenant


@pytest.mark.parametrize(
    ("rule_text", "expected_message"),
    [
        ("extra_specs = 'a=b'", "extra_specs: expected a table"),
        ("extra_specs = {}", "extra_specs: expected a table"),
        ("extra_specs.a = true", "extra_specs.a: expected a string"),
        ("name = 'a'\nexclude = 'b'", "exclude: expected a table"),
        ("name = 'a'\nexclude = {}", "exclude: has no selector"),
        ("name = 'a'\nexclude.mds = 'off'", "exclude: unknown key 'mds'"),
        ("name = 'a'\nexclude.uuid = 'b'", "exclude: uuid: 'b' is not a UUID"),
        ("exclude.name = 'a'", "rule 1: has no selector"),
        ("name = 'a'\ntrust_tenant = 'false'", "trust_tenant: expected true or false"),
        (f"instance_name = '{'*' * 1025}'", "rule: instance_name: the glob"),
        ("\n".join(f"extra_specs.k{index} = 'a'" for index in range(257)), "257 distinct keys"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_rule_is_refused(load_rule, rule_text, expected_message):
    with pytest.raises(PolicyError, match=expected_message):
        load_rule(f"{REQUIRE}\n{rule_text}")


@pytest.mark.parametrize(
    ("rule_text", "release", "expected_codes"),
    [
        ("extra_specs.a = 'b'", 32, []),
        ("extra_specs.a = 'b'", 31, ["no-match", "no-properties"]),
        ("name = '*'\nexclude.extra_specs.a = 'b'", 31, ["unused-exclusion", "no-properties"]),
        ("name = '*'\nexclude.extra_specs.a = 'b'", 32, ["no-match"]),
        ("instance_name = 'billing'", 31, ["tenant-selector"]),
        ("instance_name = 'billing'\ntrust_tenant = true", 31, []),
        ("instance_name = 'billing'\ntrust_tenant = true\nmds = 'off'", 31, ["any-tenant"]),
        (
            f"project = '{PROJECT_ID}'\ninstance_name = 'b*'\ntrust_tenant = true\nmds = 'off'",
            31,
            [],
        ),
    ],
)
def test_linter_warns_of_nova_selectors(load_rule, rule_text, release, expected_codes):
    domain = build_domain_config(build_instance_xml(extra_specs={"a": "b"}, release=release))
    warnings = RuleLinter(load_rule(f"{REQUIRE}\n{rule_text}"), [domain]).find_warnings()
    assert [warning.code for warning in warnings] == expected_codes


def test_hook_applies_an_exclusion(fake_host, epti):
    fake_host.write_config(f"[[rule]]\n{PROJECT_RULE}exclude.extra_specs.appliance = 'yes'")
    fake_host.use_stock_modules()
    appliance_xml = build_instance_xml(extra_specs={"appliance": "yes"})
    assert fake_host.run_hook("prepare", build_domain_xml(appliance_xml)) == 0
    (config_document,) = json.loads(epti("policy", "validate", "--json").out).values()
    assert config_document["rules"][0]["exclude"] == [{"extra_specs.appliance": ["yes"]}]
    # An image property with the same key and value is not an extra spec.
    other_xml = build_instance_xml(image_properties={"appliance": "yes"})
    assert fake_host.run_hook("prepare", build_domain_xml(other_xml)) == 1


def test_probe_domain_matches_the_rules_of_its_guest_but_has_no_instance_name(load_rule):
    guest_xml = client.parse_xml(build_domain_xml(INSTANCE_XML))
    probe_domain = DomainConfig.from_xml(probe.build_probe_xml(guest_xml))
    config = load_rule(f"instance_name = 'firewall-1'\n{REQUIRE}")
    assert resolve_policy(probe_domain, config, None, None).meltdown.value == "require"
    assert probe_domain.instance_name is None
    assert DomainConfig.from_element(guest_xml).instance_name == "firewall-1"


def test_instance_name_lookup_is_exact_and_unambiguous():
    names_by_uuid = {"1": "web", "2": "db", "3": "db", "4": None}
    assert find_instance_uuid("web", names_by_uuid) == "1"
    assert find_instance_uuid("we", names_by_uuid) is None
    with pytest.raises(EptiError, match=r"2 Nova instances have the name 'db'.*: 2, 3$"):
        find_instance_uuid("db", names_by_uuid)


@pytest.mark.parametrize("name", [UUID, UUID.upper(), UUID.replace("-", ""), "instance-0000002a"])
def test_instance_name_cannot_impersonate_another_domain(name):
    assert find_instance_uuid(name, {"1": name}) is None
