"""Naming, adapting and stepping environments. Nothing here imports torch."""
