"""The command modules, which epti.cli.entry_point imports on demand."""
