"""The host tools of EPTI, which protects unmodified KVM guests from Meltdown."""

__version__ = "0.1.0"
