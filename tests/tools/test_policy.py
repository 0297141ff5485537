"""Test the parsing of epti.toml and domain metadata, and the precedence of their settings."""

import itertools
from importlib.resources import files

import pytest
from fake_host import MODE_PARAMETER, UUID, build_domain_config
from lxml import etree
from support.policy_xml import build_meltdown_xml, build_policy_xml

from epti.core.domain_xml import parse_xml
from epti.core.errors import EptiError
from epti.enforcement.admission import resolve_domain_policy
from epti.policy import metadata, toml
from epti.policy.settings import SETTINGS, Layer

SCHEMA = etree.fromstring(files("epti.policy").joinpath("policy.rng").read_bytes())

NOVA_METADATA = """
<nova:instance xmlns:nova="http://openstack.org/xmlns/libvirt/nova/1.1">
  <nova:name>billing</nova:name>
  <nova:flavor name="m1.small"><nova:memory>2048</nova:memory></nova:flavor>
  <nova:owner>
    <nova:user uuid="11aa">admin</nova:user><nova:project uuid="22bb">finance</nova:project>
  </nova:owner>
</nova:instance>
"""


@pytest.fixture
def resolve_policy(fake_host):
    def resolve_with_config(config_text, metadata_xml=""):
        fake_host.write_config(config_text)
        return resolve_domain_policy(
            build_domain_config(metadata_xml), fake_host.create_local_host()
        )

    return resolve_with_config


def is_schema_valid(xml):
    return etree.RelaxNG(SCHEMA).validate(parse_xml(xml.encode(), "test"))


def build_listed_policy(*devices):
    device_elements = "".join(f"<device id='{device}'/>" for device in devices)
    return build_policy_xml(f"<passthrough mode='listed'>{device_elements}</passthrough>")


def test_built_in_defaults_apply_without_configuration(fake_host):
    fake_host.use_stock_modules()
    settings = resolve_domain_policy(
        build_domain_config(), fake_host.create_local_host()
    ).get_settings()
    assert [setting.value for setting in settings.values()] == [
        "auto",
        "auto",
        "auto",
        "allow",
        "off",
        "deny",
    ]
    assert {setting.source for setting in settings.values()} == {"built-in"}


def test_module_parameters_apply_if_no_layer_sets_the_mode(fake_host, resolve_policy):
    fake_host.write_file(MODE_PARAMETER, "require\n")
    fake_host.write_file(f"{MODE_PARAMETER}_mds", "clear\n")
    assert str(resolve_policy("").meltdown) == "require (kvm_intel.epti)"
    assert str(resolve_policy("").mds) == "clear (kvm_intel.epti_mds)"


def test_each_setting_reports_its_source(resolve_policy):
    config_text = """
        [defaults]
        meltdown = "off"
        mds = "off"
        smt = "share"
        [[rule]]
        name = "web-*"
        meltdown = "force"
        mds = "auto"
        [[rule]]
        name = "*"
        mds = "clear"
        [minimum]
        passthrough = "viommu"
    """
    assert [
        str(setting)
        for setting in resolve_policy(config_text, build_meltdown_xml("auto"))
        .get_settings()
        .values()
    ] == [
        "auto (metadata)",
        "clear (rule 2)",
        "share (defaults)",
        "viommu (minimum)",
        "off (built-in)",
        "deny (built-in)",
    ]


@pytest.mark.parametrize(
    ("selector", "expected_match"),
    [
        (f"uuid = '{UUID.upper()}'", True),
        ("uuid = '00000000-0000-0000-0000-000000000000'", False),
        ("name = ['db', 'web-?']", True),
        ("name = 'web'", False),
        ("project = 'finance'", True),
        ("project = '22bb'", True),
        ("project = 'admin'", False),
        ("flavor = 'm1.small'", True),
        ("flavor = 'm1.small'\nproject = 'sales'", False),
    ],
)
def test_rule_selectors_match_domains(resolve_policy, selector, expected_match):
    resolved_policy = resolve_policy(f"[[rule]]\n{selector}\nmeltdown = 'require'", NOVA_METADATA)
    assert (resolved_policy.meltdown.value == "require") == expected_match


@pytest.mark.parametrize("selector", ["name = 'my web'", f"uuid = '{UUID}'"])
def test_rules_match_a_probe_by_the_identity_of_its_guest(fake_host, selector):
    fake_host.write_config(f"[[rule]]\n{selector}\nmeltdown = 'off'")
    probe_uuid = "11111111-2222-3333-4444-555555555555"
    for name, expected_mode in ((f"epti-probe-{probe_uuid}", "off"), ("other", "auto")):
        domain = build_domain_config(
            name=name, uuid=probe_uuid, extra_xml=f"<title>{UUID} my web</title>"
        )
        assert (
            resolve_domain_policy(domain, fake_host.create_local_host()).meltdown.value
            == expected_mode
        )


@pytest.mark.parametrize("requested_mode", ["off", "auto", "force", "require"])
def test_metadata_cannot_weaken_a_minimum_of_require(resolve_policy, requested_mode):
    setting = resolve_policy(
        "minimum.meltdown = 'require'", build_meltdown_xml(requested_mode)
    ).meltdown
    assert setting.value == "require"
    assert setting.overruled == (
        None if requested_mode == "require" else f"{requested_mode} from metadata"
    )


def test_metadata_can_strengthen_the_minimum(resolve_policy):
    assert (
        resolve_policy("minimum.meltdown = 'auto'", build_meltdown_xml("force")).meltdown.value
        == "force"
    )


def test_metadata_cannot_extend_the_minimum_device_list(resolve_policy):
    config_text = "[minimum]\npassthrough = 'listed'\ndevices = ['0000:03:00.0', '0000:04:00.0']"
    assert resolve_policy(
        config_text, build_listed_policy("0000:03:00.0", "0000:05:00.0")
    ).devices == ("0000:03:00.0",)


def test_viommu_and_listed_restrictions_are_combined(resolve_policy):
    viommu_minimum_policy = resolve_policy(
        "minimum.passthrough = 'viommu'", build_listed_policy("0000:03:00.0")
    )
    config_text = "[minimum]\npassthrough = 'listed'\ndevices = '0000:03:00.0'"
    listed_minimum_policy = resolve_policy(
        config_text, build_policy_xml("<passthrough mode='viommu'/>")
    )
    for resolved_policy in (viommu_minimum_policy, listed_minimum_policy):
        assert resolved_policy.needs_guest_iommu
        assert resolved_policy.devices == ("0000:03:00.0",)


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        ("defaults.meltdown = 'requrie'", "defaults: meltdown: .*'requrie'.*off, auto, force, req"),
        ("defaults.meltdown = true", "defaults: meltdown: unknown value True"),
        ("defaults.meltdwon = 'require'", "defaults: unknown key 'meltdwon'.*meltdown, mds, smt"),
        ("minimun.meltdown = 'require'", "unknown key 'minimun'.*defaults, rule, minimum"),
        ("meltdown = 'require'", "unknown key 'meltdown'"),
        ("minimum = 'require'", "minimum: expected a table"),
        ("[rule]\nname = 'a'", "double brackets"),
        ("[[rule]]\nmds = 'off'", "rule 1: has no selector"),
        ("[[rule]]\nname = 'a'", "rule 1: has no setting"),
        ("[[rule]]\nname = []\nmds = 'off'", "rule 1: name: expected a string"),
        ("[[rule]]\nflavor = 42\nmds = 'off'", "rule 1: flavor: expected a string"),
        ("[[rule]]\nflavour = 'a'\nmds = 'off'", "unknown key 'flavour'.*flavor"),
        ("[[rule]]\nuuid = 'web-1'\nmds = 'off'", "rule 1: uuid: 'web-1' is not a UUID"),
        (
            "defaults.devices = '0000:03:00.0'",
            "requires passthrough=listed, but the mode is not set",
        ),
        ("defaults.passthrough = 'listed'", "at least one device"),
        ("[defaults]\npassthrough = 'listed'\ndevices = '03:00.0'", "is not a PCI address"),
        ("[defaults]\nmeltdown = require", "invalid TOML.*line 2"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (toml.MAX_BYTES + 1), "larger than 8 MiB", id="large"),
    ],
)
def test_invalid_config_error_includes_the_location(resolve_policy, config_text, expected_message):
    with pytest.raises(EptiError, match=f"epti.toml: .*{expected_message}"):
        resolve_policy(config_text)


def test_dangling_config_symlink_is_an_error(fake_host):
    fake_host.get_path("/etc/epti").mkdir(parents=True)
    fake_host.get_path("/etc/epti/epti.toml").symlink_to("missing")
    with pytest.raises(EptiError, match="No such file"):
        resolve_domain_policy(build_domain_config(), fake_host.create_local_host())


def test_config_with_bom_and_crlf_is_parsed(resolve_policy):
    config_text = "\ufeff# comment\r\n[defaults]\r\nmeltdown = 'require' # comment\r\n"
    assert resolve_policy(config_text).meltdown.value == "require"


@pytest.mark.parametrize(
    ("xml", "expected_message"),
    [
        (
            build_meltdown_xml("requrie"),
            "policy/meltdown/@mode: .*'requrie'.*off, auto, force, require",
        ),
        (build_meltdown_xml(""), "policy/meltdown/@mode: unknown value ''"),
        (
            build_policy_xml("<meltdwon mode='off'/>"),
            "element 'meltdwon'.*meltdown, mds, passthrough",
        ),
        (
            build_policy_xml("<mds stm='isolate'/>"),
            "policy/mds: unknown attribute 'stm'.*mode, smt",
        ),
        (build_policy_xml("<mds/>"), "policy/mds: requires the attribute mode or smt"),
        (build_policy_xml("<meltdown mode='off'>require</meltdown>"), "unexpected text 'require'"),
        (build_policy_xml("<mds mode='off'/><mds smt='auto'/>"), "policy/mds: duplicate element"),
        (build_policy_xml("<meltdown mode='off'><mds/></meltdown>"), "no element is allowed here"),
        (build_policy_xml("<meltdown xmlns='' mode='off'/>"), "<meltdown> has no namespace"),
        (
            build_policy_xml("<passthrough mode='deny'><device id='0000:03:00.0'/></passthrough>"),
            "mode is deny",
        ),
        (build_listed_policy(), "at least one device"),
        (build_listed_policy("eth0"), "'eth0' is not a PCI address"),
        ("<policy xmlns='urn:epti:policy:1' meltdown='off'/>", "unknown attribute 'meltdown'"),
        ("<polcy xmlns='urn:epti:policy:1'/>", "unknown element 'polcy'"),
        ("<policy xmlns='urn:epti:policy:2'/>", "expected urn:epti:policy:1"),
        ("<epti:policy xmlns:epti='urn:etpi:policy:1'/>", "expected urn:epti:policy:1"),
        ("<policy xmlns='urn:x'><meltdown mode='off'/></policy>", "expected urn:epti:policy:1"),
    ],
)
def test_invalid_metadata_is_rejected_by_parser_and_schema(xml, expected_message):
    with pytest.raises(EptiError, match=f"metadata: .*{expected_message}"):
        metadata.parse_domain_policy(build_domain_config(xml))
    assert not is_schema_valid(xml)


def test_two_policies_are_refused():
    with pytest.raises(EptiError, match="more than one"):
        metadata.parse_domain_policy(
            build_domain_config(build_meltdown_xml("off") + build_meltdown_xml("require"))
        )


def test_foreign_metadata_is_ignored():
    foreign_metadata = (
        NOVA_METADATA + "<policy xmlns='urn:reptile:1'><backup mode='daily'/></policy>"
    )
    assert metadata.parse_domain_policy(build_domain_config(foreign_metadata)).values == {}


def test_metadata_with_another_prefix_and_comments_is_parsed():
    xml = (
        "<ns0:policy xmlns:ns0='urn:epti:policy:1'>\r\n<!-- comment --><?note?>\r\n"
        "<ns0:meltdown mode='require'><!-- comment --></ns0:meltdown></ns0:policy>"
    )
    assert metadata.parse_domain_policy(build_domain_config(xml)).values == {"meltdown": "require"}
    assert is_schema_valid(xml)


def test_xml_entity_is_not_expanded():
    xml = f"<!DOCTYPE policy [<!ENTITY more ''>]>{build_policy_xml('&more;')}"
    with pytest.raises(EptiError, match="entity references are not allowed: '&more;'"):
        metadata.parse_policy(parse_xml(xml.encode(), "test"))


def test_schema_values_match_the_settings():
    schema_values = [value.text for value in SCHEMA.iter("{*}value")]
    assert sorted(schema_values) == sorted(
        value for setting in SETTINGS for value in setting.values
    )


def test_every_policy_round_trips_and_matches_the_schema():
    devices = ("/dev/vhost-vdpa-0", "0000:af:00.1", UUID)
    for modes in itertools.product(*((None, *setting.values) for setting in SETTINGS)):
        values = {
            setting.key: value for setting, value in zip(SETTINGS, modes, strict=True) if value
        }
        layer = Layer("metadata", values, devices if "listed" in modes else ())
        xml = metadata.serialize_policy(layer).replace(
            "<policy", f"<policy xmlns='{metadata.NAMESPACE}'"
        )
        assert metadata.parse_domain_policy(build_domain_config(xml)) == layer
        assert is_schema_valid(xml)
