"""Run Debian's libvirtd, its domains and the epti command in an emulated host."""

import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.sax.saxutils import escape

from .agent import Process, Result
from .builders import debian
from .cache import ensure_cache_entry
from .epti_package import install_epti_package
from .errors import LabError
from .guest import KERNEL_ARGUMENTS, GuestAgent, GuestConfig, upload_boot_files
from .host import EmulatedHost
from .paths import PROJECT_DIR
from .run_logs import summarize_logs

# Python and libvirt are slow under emulation.
TIMEOUT_SECONDS = 900.0

QEMU_PATH = "/usr/bin/qemu-system-x86_64"
CAPABILITIES_DIR = "/var/cache/libvirt/qemu/capabilities"
HOOK_PATH = "/etc/libvirt/hooks/qemu.d/epti"
PACKAGE_DIR = "/usr/lib/python3/dist-packages/epti"

# This script performs the setup of udev and systemd, which the host does not run. Only the lab's
# other host can connect to the TCP socket.
SETUP_SCRIPT = """
hostname {name}
[ ! -e /dev/kvm ] || {{ chgrp kvm /dev/kvm; chmod 660 /dev/kvm; }}
chmod 666 /dev/null /dev/zero /dev/random /dev/urandom /dev/ptmx
cat > /etc/libvirt/libvirtd.conf <<END
host_uuid = "{uuid}"
listen_tls = 0
listen_tcp = 1
auth_tcp = "none"
auth_unix_ro = "none"
auth_unix_rw = "none"
unix_sock_rw_perms = "0700"
keepalive_interval = -1
log_outputs = "3:file:/var/log/libvirtd.log"
END
echo 'keepalive_interval = -1' >> /etc/libvirt/qemu.conf
# libvirt would probe this binary too, which doubles its startup time.
rm -f /usr/bin/qemu-system-i386
virtlogd --daemon
"""

# libvirt uses its capabilities cache only if the binary's ctime equals the recorded one.
RESTORE_CAPABILITIES_SCRIPT = f"""
mkdir -p {CAPABILITIES_DIR}
tar -xf capabilities.tar -C {CAPABILITIES_DIR}
sed -i "s|<qemuctime>[0-9]*|<qemuctime>$(stat -c %Z {QEMU_PATH})|" {CAPABILITIES_DIR}/*.xml
"""

DOMAIN_TEMPLATE = """\
<domain type='kvm'>
  <name>{name}</name>
  <uuid>{uuid}</uuid>
  <metadata>{metadata}</metadata>
  <memory unit='MiB'>{config.memory_mib}</memory>
  <vcpu>{config.vcpus}</vcpu>
  <os>
    <type arch='x86_64' machine='pc'>hvm</type>
    {boot}
  </os>
  <features><acpi/><apic/></features>
  <cpu mode='host-passthrough'/>
  <on_reboot>destroy</on_reboot>
  <devices>
    <serial type='file'><source path='/job/{uuid}.console' append='on'/></serial>
    {agent}
    <controller type='usb' model='{usb}'/>
    <memballoon model='none'/>
    {devices}
  </devices>
</domain>
"""
BOOT_TEMPLATE = "<kernel>/job/{}</kernel><initrd>/job/{}</initrd><cmdline>{}</cmdline>"
AGENT_TEMPLATE = "<serial type='unix'><source mode='connect' path='/job/{}.agent'/></serial>"


def get_domain_uuid(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def format_domain_xml(
    name: str,
    config: GuestConfig,
    metadata: str,
    devices: str,
    boot_xml: str = "",
    agent_xml: str = "",
) -> str:
    return DOMAIN_TEMPLATE.format(
        name=escape(name),
        uuid=get_domain_uuid(name),
        config=config,
        metadata=metadata,
        devices=devices,
        boot=boot_xml,
        agent=agent_xml,
        usb="piix3-uhci" if "type='usb'" in devices else "none",
    )


def install_hook(host: EmulatedHost) -> None:
    """Install EPTI's libvirt hook. Call this function before libvirtd starts."""
    script_name = host.put(PROJECT_DIR / "host/qemu-hook")
    host.run(f"install -D {script_name} {HOOK_PATH} && mkdir -p /etc/epti")


class Libvirt:
    """The libvirtd of a host. Load KVM and install QEMU before calling `start`."""

    def __init__(self, host: EmulatedHost, name: str = "host") -> None:
        self.host = host
        self.name = name
        self.uri = f"qemu+tcp://{name}/system"
        host.run("set -e" + SETUP_SCRIPT.format(name=name, uuid=uuid.uuid4()))
        self.install_epti()

    def install_epti(self) -> None:
        """Install the current content of src/epti, and the command /usr/bin/epti."""
        install_epti_package(self.host, PACKAGE_DIR)
        self.write_file(
            "/usr/bin/epti",
            "#!/usr/bin/python3\nimport sys\nfrom epti.cli import main\nsys.exit(main())\n",
        )
        self.host.run("chmod +x /usr/bin/epti")

    def write_file(self, path: str, text: str) -> None:
        """Write `text` to the host's file `path`."""
        self.host.run(f"printf %s {shlex.quote(text)} > {shlex.quote(path)}")

    def start(self) -> None:
        """Start libvirtd, with the QEMU capabilities that an earlier run cached, if any."""
        host_description = self.host.run(
            f"readelf -n {QEMU_PATH} | grep 'Build ID'; grep -m1 'model name' /proc/cpuinfo;"
            " uname -rv; ls /dev/kvm; cat /sys/module/kvm_intel/parameters/nested",
            check=False,
        )

        def probe_capabilities(output_directory: Path) -> None:
            self._start_daemon()
            self.host.run(f"tar -cf capabilities.tar -C {CAPABILITIES_DIR} .")
            (output_directory / "capabilities.tar").write_bytes(self.host.read("capabilities.tar"))
            self.stop()

        cache_entry = ensure_cache_entry(
            "libvirt", [debian.get_root().name, host_description.stdout], probe_capabilities
        )
        self.host.put(cache_entry / "capabilities.tar")
        self.host.run("set -e" + RESTORE_CAPABILITIES_SCRIPT)
        self._start_daemon()

    def _start_daemon(self) -> None:
        self.host.run("libvirtd --daemon --listen", TIMEOUT_SECONDS)
        self.virsh("domcapabilities > /dev/null")

    def stop(self) -> None:
        """Stop libvirtd. Its domains keep running."""
        self.host.run(
            "pid=$(cat /run/libvirtd.pid) && kill $pid"
            " && while [ -e /run/libvirtd.pid ]; do sleep 0.1; done"
        )

    def virsh(self, arguments: str, check: bool = True) -> Result:
        """Run virsh with `arguments`, a string in shell syntax."""
        return self.host.run(f"virsh --quiet {arguments}", TIMEOUT_SECONDS, check)

    def epti(self, arguments: str, check: bool = False) -> Result:
        """Run the epti command with `arguments`, a string in shell syntax."""
        return self.host.run(f"epti {arguments}", TIMEOUT_SECONDS, check)

    def define_empty_domain(self, name: str, metadata: str = "", devices: str = "") -> None:
        """Define a domain without a kernel, which starts and migrates quickly."""
        self._define_xml(format_domain_xml(name, GuestConfig(memory_mib=16), metadata, devices))

    def define_linux_domain(
        self, name: str, config: GuestConfig | None = None, metadata: str = "", devices: str = ""
    ) -> "Domain":
        """Define a Linux guest. `metadata` and `devices` are XML.

        `config.qemu_arguments` is ignored.
        """
        domain = Domain(self, name, config or GuestConfig())
        kernel_arguments = escape(" ".join((*KERNEL_ARGUMENTS, domain.config.append)))
        boot_xml = BOOT_TEMPLATE.format(*domain.admit(self), kernel_arguments)
        self._define_xml(
            format_domain_xml(
                name, domain.config, metadata, devices, boot_xml, AGENT_TEMPLATE.format(domain.uuid)
            )
        )
        return domain

    @contextmanager
    def boot(
        self, name: str, config: GuestConfig | None = None, metadata: str = "", devices: str = ""
    ) -> Iterator["Domain"]:
        """Define and start a Linux guest, and remove its domain on exit."""
        domain = self.define_linux_domain(name, config, metadata, devices)
        try:
            domain.boot()
            yield domain
        finally:
            domain.remove()

    def _define_xml(self, xml: str) -> None:
        self.write_file("domain.xml", xml)
        self.virsh("define domain.xml")

    def save_logs(self) -> None:
        """Copy libvirt's and QEMU's logs to libvirt.log in the run directory."""
        self.host.run("tail -n 200 /var/log/libvirtd.log /var/log/libvirt/qemu/* > logs || :")
        (self.host.directory / "libvirt.log").write_bytes(self.host.read("logs"))


class Domain(GuestAgent):
    """A guest under libvirt. Its agent stays usable after save and restore, and migration."""

    def __init__(self, libvirt: Libvirt, name: str, config: GuestConfig) -> None:
        super().__init__(
            name,
            self._write_to_relay,
            lambda: summarize_logs(self.libvirt.host.directory, "host.log", "bochs.out"),
        )
        self.config = config
        self.uuid = get_domain_uuid(name)
        # The libvirtd that runs the domain. The caller must update this attribute after a
        # migration.
        self.libvirt = libvirt
        self._initrd = config.build_initrd()
        self._relays: dict[Libvirt, Process] = {}

    def _write_to_relay(self, data: bytes) -> None:
        self._relays[self.libvirt].write(data)

    def admit(self, libvirt: Libvirt) -> tuple[str, str]:
        """Prepare the host of `libvirt` to run the domain: start a relay for the agent there.

        Return the names of the kernel and the initrd, which are copied to that host.
        """
        host = libvirt.host
        address = f"UNIX-LISTEN:{self.uuid}.agent,unlink-early,unlink-close=0,mode=666"
        relay_script = f"while :; do socat -t0 {address} -; done"
        self._relays[libvirt] = host.start(relay_script, stdout=self.feed)
        return upload_boot_files(host, self.config.kernel, self._initrd)

    def boot(self) -> None:
        self.expect_new_agent()
        self.libvirt.virsh(f"start {self.uuid}")
        self.wait_until_ready(TIMEOUT_SECONDS)

    def stats(self) -> dict[str, int]:
        """Return KVM's statistics of the VM, and each vCPU statistic summed over all vCPUs."""
        totals: dict[str, int] = {}
        for line in self.libvirt.virsh(f"domstats --vm --vcpu {self.uuid}").stdout.split():
            key, _, value = line.partition("=")
            if key.endswith((".cur", ".sum", ".max")) and value.isdigit():
                stat_name = key.split(".")[-2]
                totals[stat_name] = totals.get(stat_name, 0) + int(value)
        return totals

    def read_console(self) -> str:
        """Return the guest's console output on its current host."""
        return self.libvirt.host.read(f"{self.uuid}.console").decode(errors="replace")

    def remove(self) -> None:
        """Destroy and undefine the domain on each host that `admit` prepared."""
        for libvirt, relay in self._relays.items():
            # If a host has crashed, do not mask the exception that reports it.
            with suppress(LabError):
                libvirt.virsh(f"'destroy {self.uuid}; undefine {self.uuid}'", check=False)
                relay.kill()


@contextmanager
def running_libvirt(host: EmulatedHost, name: str = "host") -> Iterator[Libvirt]:
    """Start libvirtd in `host`, with the host name `name`, and save its logs on exit."""
    libvirt = Libvirt(host, name)
    try:
        libvirt.start()
        yield libvirt
    finally:
        with suppress(LabError):
            libvirt.save_logs()
