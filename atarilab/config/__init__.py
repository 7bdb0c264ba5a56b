"""Typed settings, and reading them from flags and TOML files."""
