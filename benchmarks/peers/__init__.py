"""Runners for the peers, which come from PyPI: see docs/benchmarks.md."""
