"""OpenStack integration: the readiness trait in Placement, and Nova's live migration API."""
