"""Print the domain metadata that Nova's own serializer writes. Runs like control_plane.py."""

from nova.virt import driver
from nova.virt.libvirt import config

flavor = config.LibvirtConfigGuestMetaNovaFlavor()
flavor.name, flavor.id, flavor.extra_specs = "m1.large", "4", {"epti:meltdown": "require"}
image = config.LibvirtConfigGuestMetaImage()
image.image_meta = driver.ImageMeta(
    "", "", None, None, None, None, {"os_distro": "freebsd", "os_require_quiesce": True}
)
owner = config.LibvirtConfigGuestMetaNovaOwner()
owner.projectid, owner.projectname = "22bb", "finance"
instance = config.LibvirtConfigGuestMetaNovaInstance()
instance.package, instance.name = "34", "<billing> & co"
instance.flavor, instance.image, instance.owner = flavor, image, owner
print(instance.to_xml())
