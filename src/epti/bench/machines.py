"""The virtual machine definitions, which the `machine` key of a row in rows.toml selects."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    qemu_arguments: Sequence[str]
    kernel_arguments: Sequence[str] = ()


DEFAULT_MACHINE = "default"
# fmt: off
MACHINES = {
    DEFAULT_MACHINE: Machine(("-m", "256")),
    "smp": Machine(("-m", "256", "-smp", "2"), ("vsyscall=xonly",)),
    # The guest uses only the first 256 MiB of node 0 and the last 128 MiB of node 1.
    "numa": Machine(
        (
            "-m", "257G", "-smp", "2,sockets=2",
            "-object", "memory-backend-ram,id=node0,size=1G,reserve=off",
            "-object", "memory-backend-ram,id=node1,size=256G,reserve=off",
            "-numa", "node,memdev=node0,cpus=0", "-numa", "node,memdev=node1,cpus=1",
        ),
        ("memmap=2816M$256M", "memmap=259968M$4G", "swiotlb=noforce"),
    ),
}
# fmt: on
