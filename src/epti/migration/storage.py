"""Select the disks that --copy-storage copies, without overwriting a file on the destination.

libvirt copies into any file that already has a disk's path. That file could be the disk itself, on
shared storage, or the disk of another domain. So a disk is copied only if the destination's pool
has no such volume, and libvirt then creates it.
"""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

import libvirt

from ..virt import client
from .host import Host


@dataclass(frozen=True)
class DiskCopy:
    # The guest's name of the disk, such as "vda".
    target: str
    # The name of the volume, and of its pool on the destination.
    volume_name: str
    pool_name: str
    allocated_bytes: int


@dataclass(frozen=True)
class StoragePlan:
    copies: list[DiskCopy] = field(default_factory=list)
    # One message for each writable file or volume that is not copied.
    warnings: list[str] = field(default_factory=list)

    def find_shortage(self, destination: Host) -> str | None:
        """Return a message if a pool of `destination` has too little space for the copies."""
        for pool_name in dict.fromkeys(copy.pool_name for copy in self.copies):
            required_bytes = sum(
                copy.allocated_bytes for copy in self.copies if copy.pool_name == pool_name
            )
            if required_bytes > (free_bytes := destination.free_pool_bytes[pool_name]):
                return (
                    f"insufficient storage: the disks require {required_bytes >> 20} MiB; the pool"
                    f" '{pool_name}' on {destination.uri} has {free_bytes >> 20} MiB"
                )
        return None


def plan_storage(domain: client.Domain, xml: client.Element, destination: Host) -> StoragePlan:
    plan = StoragePlan()
    for disk in xml.iterfind("devices/disk"):
        source, target = disk.find("source"), disk.findall("target")[0].get("dev", "")
        is_shared = disk.find("readonly") is not None or disk.find("shareable") is not None
        if source is None or is_shared or not (source.get("file") or source.get("volume")):
            continue
        path = PurePosixPath(source.get("file") or source.get("volume", ""))
        pool = _find_pool(destination.connection, source.get("pool"), str(path.parent))
        if pool is None:
            cause = f"has no active storage pool for {source.get('pool') or path.parent}"
        else:
            # Without a refresh, the pool does not list files that other programs have created.
            pool.refresh()
            if path.name not in pool.listVolumes():
                destination.free_pool_bytes.setdefault(pool.name(), pool.info()[3])
                allocated_bytes = domain.blockInfo(target)[1]
                plan.copies.append(DiskCopy(target, path.name, pool.name(), allocated_bytes))
                continue
            cause = f"already has the volume '{path.name}' in the pool '{pool.name()}'"
        plan.warnings.append(
            f"the disk {target} is not copied, because the destination {cause}; libvirt refuses the"
            " migration unless that disk is on shared storage"
        )
    return plan


def _find_pool(
    connection: client.Connection, pool_name: str | None, directory: str
) -> libvirt.virStoragePool | None:
    """Return the active pool named `pool_name`, or if that is None the pool of `directory`."""
    try:
        if pool_name:
            pool = connection.storagePoolLookupByName(pool_name)
        else:
            pool = connection.storagePoolLookupByTargetPath(directory)
    except libvirt.libvirtError as error:
        if error.get_error_code() != libvirt.VIR_ERR_NO_STORAGE_POOL:
            raise
        return None
    return pool if pool.isActive() else None
