"""Building blocks of the atarilab training scripts.

The package files import nothing, so that an emulator worker starts without loading torch.
"""

__version__ = "0.1.0"
