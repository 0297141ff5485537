"""Access to the local host's kernel and files. Does not import libvirt."""
