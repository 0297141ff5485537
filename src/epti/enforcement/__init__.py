"""Admission checks and QEMU's policy file. Does not import libvirt."""
