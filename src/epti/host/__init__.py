"""Host readiness checks, KVM module activation and host polling."""
