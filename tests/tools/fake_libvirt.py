"""A wrapper of libvirt's test driver that adds simulated KVM statistics."""

from uuid import NAMESPACE_OID, uuid5

import libvirt
from fake_host import build_domain_xml

from epti.core.model import ExemptionState, MeltdownMode, PassthroughMode, Reason, State
from epti.policy import metadata
from epti.virt import client

URI = "test:///default"


def build_libvirt_error(message, code=libvirt.VIR_ERR_OPERATION_FAILED):
    error = libvirt.libvirtError(message)
    # The constructor uses the thread's last libvirt error, if any, instead of `message`.
    error.args, error.err = (message,), (code,)
    return error


def build_kvm_stats(
    state="protected",
    reason="none",
    policy="auto",
    managed=1,
    sequence=1,
    mds=("protected", "none"),
):
    values_by_name = {
        "state": list(State).index(state),
        "reason": list(Reason).index(reason),
        "policy": list(MeltdownMode).index(policy),
        "mds_state": list(State).index(mds[0]),
        "mds_reason": list(Reason).index(mds[1]),
        "mds_policy": 1,
        "managed": managed,
        "sequence": sequence,
    }
    return {f"vm.epti_{name}.cur": value for name, value in values_by_name.items()}


def build_caveat_stats(offload_mask=0, exemptions="deny"):
    """Return the statistics that the modules of release 0.1.0 lack."""
    return {
        "vm.epti_offload.cur": offload_mask,
        "vm.epti_exemptions.cur": list(ExemptionState).index(exemptions),
    }


def build_qemu_stats(passthrough="allow", devices=0, core_scheduling=0):
    """Return the statistics that EPTI's QEMU adds."""
    values_by_name = {
        "passthrough": list(PassthroughMode).index(passthrough),
        "devices": devices,
        "core_scheduling": core_scheduling,
    }
    return {f"vm.qemu_epti_{name}.cur": value for name, value in values_by_name.items()}


STOCK_KVM_STATS = {"vm.pages_4k.cur": 1}


class FakeLibvirt:
    """An open connection to the test driver, with simulated statistics by domain name.

    All connections of a process share the driver's domains while at least one connection is open.
    """

    def __init__(self, monkeypatch):
        client.run_event_loop()
        self.connection = libvirt.open(URI)
        self.remove_domains()
        self.stats = {}
        self.monkeypatch = monkeypatch
        monkeypatch.setenv("LIBVIRT_DEFAULT_URI", URI)
        stats_class = client.DomainStats
        monkeypatch.setattr(
            client,
            "DomainStats",
            lambda domain, stats_record: stats_class(
                domain, stats_record | self.stats.get(domain.name(), {})
            ),
        )

    def define_domain(self, name, metadata="", devices=""):
        xml = build_domain_xml(metadata, devices, name, uuid5(NAMESPACE_OID, name), "test")
        return self.connection.defineXML(xml)

    def start_domain(self, name, metadata="", devices="", kvm_stats=None):
        self.stats[name] = build_kvm_stats() if kvm_stats is None else kvm_stats
        domain = self.define_domain(name, metadata, devices)
        domain.create()
        return domain

    def simulate_remote_host(self):
        self.monkeypatch.setattr("epti.status.collector.is_local_uri", lambda _: False)

    def remove_domains(self):
        for domain in self.connection.listAllDomains():
            if domain.isActive():
                domain.destroy()
            domain.undefine()


def set_policy(domain, policy_body):
    """Set the live policy of `domain` to `policy_body`, like `virsh metadata --live`."""
    metadata_type, live_flag = libvirt.VIR_DOMAIN_METADATA_ELEMENT, libvirt.VIR_DOMAIN_AFFECT_LIVE
    domain.setMetadata(
        metadata_type, f"<policy>{policy_body}</policy>", "any", metadata.NAMESPACE, live_flag
    )
