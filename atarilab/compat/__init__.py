"""Keeps working what earlier releases offered: their modules, names, arguments and file formats.

Nothing here is needed to read or change a trainer. `names` lists what has moved or been renamed.
"""

from atarilab.compat.aliases import keep_released_names

__all__ = ["keep_released_names"]
