"""The read-only web dashboard: host polling, guest tracking and the Flask views."""
