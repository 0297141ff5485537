"""The service that applies policy changes to running domains and logs their state."""
