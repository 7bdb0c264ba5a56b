"""atarilab from Python: `atarilab.load` and `atarilab.train`."""
