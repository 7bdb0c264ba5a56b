"""The machine's limits, signals and worker processes. Nothing here imports torch."""
