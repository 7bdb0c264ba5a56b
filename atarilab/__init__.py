"""Building blocks of the atarilab training scripts. Importing it registers the chain and the maze with Gymnasium.

The package files import nothing else, so that an emulator worker starts without loading torch.
"""

import gymnasium

from atarilab.compat import finder

__version__ = "0.1.0"

finder.install()

gymnasium.register("atarilab/Chain-v0", "atarilab.environments.chain:Chain", max_episode_steps=109)
gymnasium.register("atarilab/Maze-v0", "atarilab.environments.maze:Maze", max_episode_steps=250)
