"""Test `epti policy set` with `require`, with --wait, and on Nova instances."""

import libvirt
import pytest
from fake_host import MODE_PARAMETER
from fake_libvirt import build_kvm_stats, build_qemu_stats
from support.policy_xml import build_meltdown_xml

from epti.core.model import Reason, State
from epti.policy.settings import SETTINGS
from epti.rollout import blocking
from epti.virt import client

INACTIVE_XML_FLAG = libvirt.VIR_DOMAIN_XML_INACTIVE
NOVA_METADATA_TEMPLATE = "<n:instance xmlns:n='http://openstack.org/xmlns/libvirt/nova/{}'/>"
SET_COMMAND = ("policy", "set", "web")
REQUIRE_COMMAND = (*SET_COMMAND, "--meltdown", "require")

OFF_STATS = build_kvm_stats("exposed", "policy-off", "off") | build_qemu_stats()
PENDING_REQUIRE_STATS = build_kvm_stats("pending", policy="require")


def build_prediction(state, reason="none"):
    return {
        "vm.qemu_epti_require_state.cur": list(State).index(state),
        "vm.qemu_epti_require_reason.cur": list(Reason).index(reason),
    }


BLOCKED_PREDICTION = build_prediction("blocked", "guest-32bit")


@pytest.fixture(autouse=True)
def no_prediction_timeout(monkeypatch):
    monkeypatch.setattr(blocking, "PREDICTION_TIMEOUT_SECONDS", 0)


def replace_stats_after_reads(fake_libvirt, monkeypatch, read_count, new_stats):
    """Set the statistics of the domain "web" to `new_stats` after `read_count` reads."""
    read_stats, all_stats = client.read_stats, []

    def read_and_record_stats(*arguments, **options):
        if len(all_stats) == read_count:
            fake_libvirt.stats["web"] = new_stats
        all_stats.append(read_stats(*arguments, **options))
        return all_stats[-1]

    monkeypatch.setattr(client, "read_stats", read_and_record_stats)


def get_definitions(domain):
    return domain.XMLDesc(), domain.XMLDesc(INACTIVE_XML_FLAG)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("kvm_stats", "expected_message"),
    [
        (
            OFF_STATS | BLOCKED_PREDICTION,
            "would pause the guest as blocked (guest-32bit). The guest's kernel is",
        ),
        (
            build_kvm_stats("pending") | BLOCKED_PREDICTION,
            "would pause the guest as blocked (guest-32bit)",
        ),
        (
            build_kvm_stats("pending", policy="force") | BLOCKED_PREDICTION,
            "as blocked (guest-32bit)",
        ),
        (
            OFF_STATS | BLOCKED_PREDICTION | {"vm.qemu_epti_require_reason.cur": 999},
            "unknown to this version of epti",
        ),
        (
            OFF_STATS | build_prediction("pending"),
            "prediction is pending. Set `--meltdown auto` first",
        ),
        # No prediction is available with the modules (first case) or QEMU (second case) of 0.1.0.
        (
            OFF_STATS | build_prediction("unknown"),
            "prediction is unknown. Set `--meltdown auto` first",
        ),
        (OFF_STATS, "prediction is unknown. Set `--meltdown auto` first"),
        ({}, "cannot determine whether meltdown=require would pause the guest, which is unknown"),
    ],
)
def test_require_is_refused_if_it_may_pause_the_guest(
    fake_libvirt, epti, kvm_stats, expected_message, is_remote
):
    web_domain = fake_libvirt.start_domain("web", build_meltdown_xml("off"), kvm_stats=kvm_stats)
    if is_remote:
        fake_libvirt.simulate_remote_host()
    initial_definitions = get_definitions(web_domain)
    result = epti(*REQUIRE_COMMAND, "--live", "--config")
    assert (result.status, get_definitions(web_domain)) == (1, initial_definitions)
    assert expected_message in result.err

    assert epti(*REQUIRE_COMMAND, "--force").status == 0
    assert 'mode="require"' in web_domain.XMLDesc()


@pytest.mark.parametrize(
    "kvm_stats",
    [
        OFF_STATS | build_prediction("protected"),
        OFF_STATS | build_prediction("not-needed", "guest-kpti"),
        build_kvm_stats("not-needed", "cpu-not-affected", "off"),
        build_kvm_stats("exposed", "guest-32bit", "force")
        | build_prediction("not-needed", "guest-kpti"),
        build_kvm_stats("pending") | build_prediction("pending"),
        build_kvm_stats("blocked", "guest-32bit", "require") | BLOCKED_PREDICTION,
        build_kvm_stats(),
    ],
)
def test_require_is_stored_if_it_pauses_no_running_guest(fake_libvirt, epti, kvm_stats):
    web_domain = fake_libvirt.start_domain("web", kvm_stats=kvm_stats)
    assert epti(*REQUIRE_COMMAND).status == 0
    assert 'mode="require"' in web_domain.XMLDesc()


@pytest.mark.parametrize("mode", ["auto", "force", "inherit"])
def test_other_modes_are_stored_regardless_of_the_prediction(fake_libvirt, epti, mode):
    fake_libvirt.start_domain(
        "web", build_meltdown_xml("off"), kvm_stats=OFF_STATS | BLOCKED_PREDICTION
    )
    assert epti(*SET_COMMAND, "--meltdown", mode).status == 0


def test_validate_uses_the_prediction_if_the_mode_is_off(fake_host, fake_libvirt, epti, tmp_path):
    candidate_path = tmp_path / "new.toml"
    candidate_path.write_text('[minimum]\nmeltdown = "require"\n')
    fake_libvirt.start_domain("web", kvm_stats=OFF_STATS | build_prediction("protected"))
    assert epti("policy", "validate", "--all", "--host-config", str(candidate_path)).status == 0

    fake_libvirt.start_domain(
        "old", kvm_stats=OFF_STATS | build_prediction("blocked", "guest-32bit")
    )
    result = epti("policy", "validate", "--all", "--host-config", str(candidate_path))
    assert (result.status, "blocked (guest-32bit)" in result.out + result.err) == (1, True)


def test_pending_prediction_is_sampled_again(fake_libvirt, epti, monkeypatch):
    monkeypatch.setattr(blocking, "PREDICTION_TIMEOUT_SECONDS", 60)
    fake_libvirt.start_domain(
        "web", kvm_stats=build_kvm_stats("pending") | build_prediction("pending")
    )
    replace_stats_after_reads(
        fake_libvirt, monkeypatch, 3, build_kvm_stats("pending") | BLOCKED_PREDICTION
    )
    assert "blocked (guest-32bit)" in epti(*REQUIRE_COMMAND).err


@pytest.mark.parametrize("options", [("--meltdown", "inherit"), ("--reset",)])
@pytest.mark.parametrize("mode_source", ["defaults", "parameter", "remote"])
def test_inherited_require_is_checked(fake_host, fake_libvirt, epti, mode_source, options):
    web_domain = fake_libvirt.start_domain(
        "web", build_meltdown_xml("off"), kvm_stats=OFF_STATS | BLOCKED_PREDICTION
    )
    match mode_source:
        case "defaults":
            fake_host.write_config("defaults.meltdown = 'require'")
        case "parameter":
            fake_host.write_file(MODE_PARAMETER, "require\n")
        case "remote":
            fake_libvirt.simulate_remote_host()
    initial_definitions = get_definitions(web_domain)
    result = epti(*SET_COMMAND, *options)
    assert (result.status, get_definitions(web_domain)) == (1, initial_definitions)
    assert "would pause the guest as blocked (guest-32bit)" in result.err
    assert epti(*SET_COMMAND, "--mds", "off").status == 0


@pytest.mark.parametrize(
    ("kvm_stats", "expected_message"),
    [
        (
            build_kvm_stats("blocked", "guest-32bit", "require"),
            "has paused web as blocked (guest-32bit)",
        ),
        (PENDING_REQUIRE_STATS | BLOCKED_PREDICTION, "will pause web as blocked (guest-32bit)"),
    ],
)
def test_wait_fails_if_the_guest_is_blocked(fake_libvirt, epti, kvm_stats, expected_message):
    fake_libvirt.start_domain("web", kvm_stats=kvm_stats)
    result = epti(*REQUIRE_COMMAND, "--force", "--wait")
    assert result.status == 1
    assert expected_message in result.err


def test_wait_continues_while_the_state_is_pending(fake_libvirt, epti, monkeypatch):
    fake_libvirt.start_domain("web", kvm_stats=PENDING_REQUIRE_STATS)
    replace_stats_after_reads(
        fake_libvirt, monkeypatch, 3, build_kvm_stats("blocked", "guest-32bit", "require")
    )
    result = epti(*REQUIRE_COMMAND, "--force", "--wait")
    assert (result.status, "has paused web" in result.err) == (1, True)


def test_wait_succeeds_for_a_guest_that_stays_pending(fake_libvirt, epti):
    fake_libvirt.start_domain("web", kvm_stats=PENDING_REQUIRE_STATS)
    result = epti(*REQUIRE_COMMAND, "--wait", "--timeout", 0.3)
    assert (result.status, result.out.splitlines()[-1]) == (0, "web: pending")


def test_wait_continues_while_blocked_after_the_mode_is_relaxed(fake_libvirt, epti, monkeypatch):
    fake_libvirt.start_domain(
        "web",
        build_meltdown_xml("require"),
        kvm_stats=build_kvm_stats("blocked", "guest-32bit", "require"),
    )
    replace_stats_after_reads(
        fake_libvirt, monkeypatch, 3, build_kvm_stats("exposed", "guest-32bit")
    )
    result = epti(*SET_COMMAND, "--meltdown", "auto", "--wait")
    assert (result.status, result.out.splitlines()[-1]) == (0, "web: exposed (guest-32bit)")


@pytest.mark.parametrize("schema_version", ["1.0", "1.1"])
@pytest.mark.parametrize("options", ["--config", "--live --config", "--config --force"])
def test_persistent_change_to_a_nova_instance_is_refused(
    fake_libvirt, epti, schema_version, options
):
    web_domain = fake_libvirt.start_domain("web", NOVA_METADATA_TEMPLATE.format(schema_version))
    initial_definitions = get_definitions(web_domain)
    result = epti(*REQUIRE_COMMAND, *options.split())
    assert (result.status, get_definitions(web_domain)) == (1, initial_definitions)
    assert f'[[rule]] with uuid = "{web_domain.UUIDString()}"' in result.err


def test_nova_instance_accepts_only_a_live_change(fake_libvirt, epti):
    web_domain = fake_libvirt.start_domain("web", NOVA_METADATA_TEMPLATE.format("1.1"))
    assert epti(*REQUIRE_COMMAND).out == "web: the policy is stored for the running domain.\n"
    web_domain.destroy()
    assert "is a Nova instance" in epti(*REQUIRE_COMMAND).err


def test_help_documents_every_mode_and_that_require_can_pause_a_guest(epti):
    help_text = " ".join(epti("policy", "set", "--help").out.split())
    assert "`--meltdown require` can pause a guest" in help_text
    for setting in SETTINGS:
        option_help = help_text.partition(f"--{setting.key} [")[2].partition("|inherit]")[2]
        explanation = option_help.partition("|inherit]")[0]
        assert [value for value in setting.values if f" {value}: " not in explanation] == []
