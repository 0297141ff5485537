"""Types, reason codes, domain XML parsing and output that every other package uses."""
