"""A second host in namespaces of an emulated host, for libvirt migrations in one emulator."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from .agent import DEFAULT_TIMEOUT_SECONDS
from .host import EmulatedHost

OUTER_ADDRESS = "10.0.1.1"
INNER_ADDRESS = "10.0.1.2"

NETWORK_SCRIPT = """
modprobe veth
ip netns add {name}
ip link add outer type veth peer name inner netns {name}
ip address add {outer_address}/24 dev outer
ip link set outer mtu 65000 up
printf '{outer_address} %s\\n{inner_address} {name}\\n' $(hostname) >> /etc/hosts
"""

# The inner host gets a copy of libvirt's configuration and hooks, and empty state directories.
INIT_SCRIPT = f"""
ip link set lo up
ip address add {INNER_ADDRESS}/24 dev inner
ip link set inner mtu 65000 up
mount -t tmpfs job /job
cp -a /etc/libvirt /job/etc
rm -rf /job/etc/qemu
mount --bind /job/etc /etc/libvirt
for directory in /run /var/log /var/lib/libvirt /var/cache/libvirt; do
    mount -t tmpfs -o mode=755 state $directory
done
mkdir /var/log/libvirt
cd /job
exec agent
"""


@contextmanager
def compartment(host: EmulatedHost, name: str) -> Iterator[EmulatedHost]:
    """Yield a host `name` that shares the kernel, the programs and /tmp with `host`.

    Each of the two hosts can resolve the other host's name.
    """
    addresses = {"outer_address": OUTER_ADDRESS, "inner_address": INNER_ADDRESS}
    host.run("set -e" + NETWORK_SCRIPT.format(name=name, **addresses))
    inner_run_directory = host.directory / name
    inner_run_directory.mkdir()
    (inner_run_directory / "transfer.img").symlink_to(host.directory / "transfer.img")

    def write_to_agent(data: bytes) -> None:
        agent_process.write(data)

    inner_host = EmulatedHost(inner_run_directory, write_to_agent)
    unshare_command = "unshare --mount --uts --pid --mount-proc --kill-child"
    agent_process = host.start(
        f"exec ip netns exec {name} {unshare_command} sh -ec {shlex.quote(INIT_SCRIPT)}",
        stdout=inner_host.feed,
        on_end=inner_host.disconnect,
    )
    try:
        inner_host.wait_until_ready(DEFAULT_TIMEOUT_SECONDS)
        yield inner_host
    finally:
        agent_process.kill()
