"""Layers, returns, losses, storage and optimisers."""
