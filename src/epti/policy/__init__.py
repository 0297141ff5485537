"""Policy settings, their sources (epti.toml and domain metadata), and their precedence."""
