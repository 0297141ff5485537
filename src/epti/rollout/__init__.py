"""Preview and apply policy changes."""
