"""Test the index of rules and globs, the cache of epti.toml, and the limits on policy input."""

import fnmatch
import random
import time
import tomllib

import pytest
from fake_host import UUID, build_domain_config, build_domain_xml, build_hostdev_xml
from support.policy_xml import build_meltdown_xml, build_policy_xml

from epti.policy import config, globs, toml
from epti.policy.rules import Rule, RuleIndex
from epti.policy.settings import SETTINGS, Layer, PolicyError


def generate_text(random_generator, alphabet, max_length):
    return "".join(random_generator.choices(alphabet, k=random_generator.randint(1, max_length)))


def record_calls(monkeypatch, module, function_name):
    calls, function = [], getattr(module, function_name)
    monkeypatch.setattr(module, function_name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_glob_index_matches_the_same_names_as_fnmatch():
    random_generator = random.Random(1)
    patterns = {generate_text(random_generator, "aab*?[]!-^\\", 7) for _ in range(3000)}
    glob_index = globs.GlobIndex(patterns)
    match_count = 0
    for name in {generate_text(random_generator, "aab[]!-^\\*\n", 5) for _ in range(300)}:
        expected_patterns = sorted(
            pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern)
        )
        assert sorted(glob_index.find_matches(name)) == expected_patterns
        match_count += len(expected_patterns)
    assert match_count > 1000


def test_rule_index_matches_a_linear_scan():
    random_generator = random.Random(2)
    value_pools = {
        "uuid": [UUID, UUID.replace("0", "1")],
        "name": ["web", "db", "w*", "*b", "[dw]?", "[dw]", "x*"],
        "project": ["p1", "p2", "p*"],
        "flavor": ["f1", "f2"],
    }

    def sample_values(population):
        return random_generator.sample(population, random_generator.randint(1, 2))

    for _ in range(500):
        rules = [
            Rule(
                {
                    selector: tuple(sample_values(value_pools[selector]))
                    for selector in sample_values(list(value_pools))
                },
                Layer(
                    f"rule {rule_number}",
                    {setting.key: setting.default for setting in sample_values(SETTINGS)},
                ),
            )
            for rule_number in range(random_generator.randint(0, 20))
        ]
        domain_values = {
            selector: random_generator.choice(value_pool[:2])
            for selector, value_pool in value_pools.items()
        }
        domain_values["name"] = random_generator.choice(["web", "db", "[dw]"])
        nova_template = (
            "<instance xmlns='http://openstack.org/xmlns/libvirt/nova/1.1'>"
            "<flavor name='{flavor}'/><owner><project uuid='{project}'/></owner></instance>"
        )
        domain = build_domain_config(
            nova_template.format(**domain_values),
            name=domain_values["name"],
            uuid=domain_values["uuid"],
        )
        expected_layers = [
            rule.layer
            for rule in rules
            if all(
                any(fnmatch.fnmatchcase(domain_values[key], value) for value in values)
                if key == "name"
                else domain_values[key] in values
                for key, values in rule.selectors.items()
            )
        ]
        actual_layers = RuleIndex(rules).find_layers(domain)
        assert {key: layer.source for layer in actual_layers for key in layer.values} == {
            key: layer.source for layer in expected_layers for key in layer.values
        }


@pytest.mark.parametrize(
    ("pattern_template", "expected_compile_count"),
    [("web-{}-a", 0), ("web-{}-*", 1), ("*-{}-a", 1), ("web*-{}-?", 1)],
)
def test_only_candidate_globs_are_compiled(
    fake_host, monkeypatch, pattern_template, expected_compile_count
):
    name_patterns = [pattern_template.format(pattern_index) for pattern_index in range(5000)]
    fake_host.write_config(f"[[rule]]\nname = {name_patterns}\nmds = 'clear'")
    calls = record_calls(monkeypatch, fnmatch, "translate")
    assert (
        len(
            fake_host.create_local_host().config.rule_index.find_layers(
                build_domain_config(name="web-77-a")
            )
        )
        == 1
    )
    assert len(calls) == expected_compile_count


@pytest.mark.parametrize("config_text", ["defaults.mds = 'clear'", "defaults.mds = 'invalid'"])
def test_status_parses_the_config_once(fake_host, fake_libvirt, epti, monkeypatch, config_text):
    fake_host.write_config(config_text)
    for name in ("a", "b", "c"):
        fake_libvirt.start_domain(name)
    calls = record_calls(monkeypatch, tomllib, "loads")
    epti("status")
    epti("status")
    assert len(calls) == 1


def test_rewrite_with_the_same_size_and_timestamps_is_loaded(tmp_path, monkeypatch):
    config_path = tmp_path / "epti.toml"
    config_path.write_text("defaults.meltdown = 'auto' ")
    stat_result = config_path.stat()
    monkeypatch.setattr(config.os, "fstat", lambda _: stat_result)
    monkeypatch.setattr(config.time, "time", lambda: stat_result.st_ctime)
    assert config.load_config(config_path).defaults.values == {"meltdown": "auto"}
    config_path.write_text("defaults.meltdown = 'force'")
    assert config.load_config(config_path).defaults.values == {"meltdown": "force"}


def test_config_is_cached_until_it_changes(tmp_path, monkeypatch):
    config_path = tmp_path / "epti.toml"
    config_path.write_text("defaults.meltdown = 'auto'")
    future_time = time.time() + 3600
    monkeypatch.setattr(config.time, "time", lambda: future_time)
    assert config.load_config(config_path) is config.load_config(config_path)
    config_path.write_text("defaults.meltdown = 'require'")
    assert config.load_config(config_path).defaults.values == {"meltdown": "require"}
    config_path.unlink()
    assert config.load_config(config_path, optional=True) == config.Config()


RULE_PREFIX = "[[rule]]\nmds = 'off'\nname = "
DEEP_TABLE = ("{" + "a." * 14 + "a = ") * 150 + "1" + "}" * 150
INVALID_TOML = {
    "hexadecimal": ("\ndefaults.mds = 0x" + "f" * 100_000, "line 2: a number or bare key is long"),
    "octal": (RULE_PREFIX + "[0o" + "7" * 100_000 + "]", "line 3: a number"),
    "binary": ("defaults.devices = {a = 0b" + "1_" * 100_000 + "1}", "longer than 256"),
    "decimal": ("defaults.mds = -" + "9" * 100_000, "longer than 256"),
    "float": ("defaults.mds = 1e999999", "unknown value inf"),
    "date": ("defaults.mds = 1979-05-27", "unknown value datetime.date"),
    "invalid date": ("defaults.mds = 0000-00-00", "invalid TOML"),
    "surrogate": ('defaults.mds = "\\ud800"', "invalid TOML"),
    "string": (f"defaults.mds = '{'x' * 100_000}'", "unknown value 'xxx"),
    "dotted key": ("defaults.mds" + ".a" * 100_000 + " = 1", "more than 16 parts"),
    "quoted key": ('"""\n\n"""\n[' + '"=" . ' * 100_000 + "a]", "line 4: a dotted key"),
    "arrays": ("defaults.mds = " + "[" * 100_000 + "]" * 100_000, "nested too deeply"),
    "tables": ("defaults.mds = " + "{a=" * 100_000, "nested too deeply"),
    "dotted tables": (f"defaults.mds = {DEEP_TABLE}", "unknown value {'a'"),
    "long glob": (f"{RULE_PREFIX}'{'[' * 1025}'", "longer than 1024 characters"),
    "similar globs": (
        RULE_PREFIX + str([f"a[{index}]" for index in range(1025)]),
        "more than 1024 globs",
    ),
}


@pytest.mark.parametrize(
    ("config_text", "expected_message"), INVALID_TOML.values(), ids=INVALID_TOML
)
def test_invalid_toml_produces_one_short_error(
    fake_host, epti, capsys, config_text, expected_message
):
    fake_host.write_config(config_text)
    result = epti("policy", "validate")
    assert (result.status, expected_message in result.err) == (1, True)
    assert len(result.err) < 500
    assert fake_host.run_hook("prepare", build_domain_xml()) == 1
    assert capsys.readouterr().err == result.err


@pytest.mark.parametrize(
    "template",
    ["'{}'", '"{}"', '"\\"{}"', "'''a'\n''{}''''", '"""a"\\"""\n{}""""', "'a' # it's {}"],
)
def test_limits_do_not_apply_inside_strings_and_comments(template):
    toml_text = f"a = {template.format('x' * 300 + '.y' * 30)}\n"
    assert toml.parse_toml(toml_text.encode(), "test") == tomllib.loads(toml_text)
    with pytest.raises(PolicyError, match="more than 16 parts"):
        toml.parse_toml(f"{toml_text}b{'.b' * 16} = 1".encode(), "test")


ENTITY_DECLARATIONS = "".join(
    f"<!ENTITY e{index + 1} '{f'&e{index};' * 10}'>" for index in range(12)
)
INVALID_XML = {
    "nesting": (build_policy_xml("<a>" * 100_000 + "</a>" * 100_000), "not well-formed"),
    "vcpus": (build_domain_xml(vcpu_count="9" * 100_000), "malformed number"),
    "hexadecimal": (
        build_domain_xml(devices=build_hostdev_xml(3).replace("0x03", "0x" + "f" * 100_000)),
        "number",
    ),
    "character": (build_meltdown_xml("&#x" + "f" * 100_000 + ";"), "not well-formed"),
    "value": (build_meltdown_xml("x" * 100_000), "unknown value"),
    "element": (build_policy_xml(f"<{'a' * 40_000}/>"), "unknown element"),
    "end tag": (build_policy_xml(f"<{'a' * 40_000}>"), "not well-formed"),
    "namespace": (build_domain_xml("<policy xmlns='urn:epti}:1'/>"), "urn:epti}"),
    "encoding": ("<?xml version='1.0' encoding='none'?><policy/>", "not well-formed"),
    "entities": (
        f"<!DOCTYPE a [<!ENTITY e0 'a'>{ENTITY_DECLARATIONS}]>{build_meltdown_xml('&e12;')}",
        "not well-formed",
    ),
    "empty": ("", "not well-formed"),
}


@pytest.mark.parametrize(("xml", "expected_message"), INVALID_XML.values(), ids=INVALID_XML)
def test_invalid_xml_produces_one_short_error(epti, tmp_path, xml, expected_message):
    (tmp_path / "a.xml").write_text(xml)
    result = epti("policy", "validate", tmp_path / "a.xml")
    assert (result.status, expected_message in result.err) == (1, True)
    assert len(result.err) < 500
