"""Building blocks of the atarilab training scripts. Importing it registers the chain and the maze with Gymnasium.

The package files import nothing else, so that an emulator worker starts without loading torch. So `atarilab.load` and
`atarilab.train` are imported when they are first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from atarilab.compat import finder

if TYPE_CHECKING:
    from atarilab.api.agent import Agent as Agent
    from atarilab.api.agent import load as load
    from atarilab.api.training import train as train

__version__ = "0.1.0"
_LAZY = {"Agent": "atarilab.api.agent", "load": "atarilab.api.agent", "train": "atarilab.api.training"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'atarilab' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


finder.install()

gymnasium.register("atarilab/Chain-v0", "atarilab.environments.chain:Chain", max_episode_steps=109)
gymnasium.register("atarilab/Maze-v0", "atarilab.environments.maze:Maze", max_episode_steps=250)
