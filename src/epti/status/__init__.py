"""Per-domain protection reports, and the host record."""
