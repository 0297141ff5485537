"""Compare the sample output in the manual with the output of `epti` on a fake host."""

import doctest
from pathlib import Path

import pytest
from fake_guest import LOAD_CR3, FakeGuest, add_recursive_entry, install_fake_monitor
from fake_libvirt import build_kvm_stats
from manual_pages import PAGES, parse_page
from support.policy_xml import build_meltdown_xml

# In a sample, "..." matches any text.
MATCH_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
NEW_CONFIG = """
[[rule]]
name = "web"
meltdown = "require"
[[rule]]
name = "gup-*"
passthrough = "deny"
"""


def get_samples():
    """Return the sample output of each `epti` command in a `console` block, by its arguments."""
    console_blocks = [
        token.content for page in PAGES for _, token in parse_page(page) if token.info == "console"
    ]
    return dict(
        block.removeprefix("$ epti ").split("\n", 1)
        for block in console_blocks
        if block.startswith("$ epti ")
    )


def prepare_status(fake_host, fake_libvirt):
    fake_host.enable_smt()
    fake_libvirt.start_domain(
        "web", build_meltdown_xml("require"), kvm_stats=build_kvm_stats(policy="require")
    )
    fake_libvirt.start_domain(
        "db", build_meltdown_xml("force"), kvm_stats=build_kvm_stats(managed=0)
    )


def prepare_policy_show(fake_host, fake_libvirt):
    fake_host.write_config('[[rule]]\nname = "web"\nsmt = "share"\n[minimum]\nmeltdown = "require"')
    fake_libvirt.start_domain("web", build_meltdown_xml("off"))


def prepare_preview(_fake_host, fake_libvirt):
    Path("new.toml").write_text(NEW_CONFIG)
    fake_libvirt.start_domain("web")
    fake_libvirt.define_domain("db")


def prepare_invalid_policy(_fake_host, _fake_libvirt):
    Path("web.xml").write_text(build_meltdown_xml("requrie"))


def prepare_survey(_fake_host, fake_libvirt):
    start_guest = install_fake_monitor(fake_libvirt)
    unsupported_guest = FakeGuest()
    add_recursive_entry(unsupported_guest)
    start_guest(unsupported_guest, "appliance")
    start_guest(FakeGuest(LOAD_CR3, has_kpti=True), "db")
    start_guest(FakeGuest(), "web")


SETUP_FUNCTIONS = {
    "survey --target meltdown": prepare_survey,
    "status": prepare_status,
    "policy show web": prepare_policy_show,
    "policy validate --all --host-config new.toml": prepare_preview,
    "policy validate web.xml": prepare_invalid_policy,
}


@pytest.mark.parametrize("arguments", get_samples())
def test_sample_matches_the_output(fake_host, fake_libvirt, epti, monkeypatch, tmp_path, arguments):
    monkeypatch.chdir(tmp_path)
    SETUP_FUNCTIONS[arguments](fake_host, fake_libvirt)
    result = epti(*arguments.split())
    output = result.out + result.err
    assert doctest.OutputChecker().check_output(get_samples()[arguments], output, MATCH_FLAGS), (
        output
    )
