"""Access to libvirt."""
