"""Starting a trainer: its place among torchrun's processes, its environments and its run folder."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch

from atarilab.environments.shard import EnvFactory
from atarilab.environments.vector import VectorEnv
from atarilab.errors import UsageError, say
from atarilab.learning import ranks
from atarilab.runs import checkpoints
from atarilab.runs.config import RunConfig
from atarilab.runs.follower import Follower
from atarilab.runs.run import Run

_MANY_ENVS = 64  # these take a noticeable time to start


class Launch(contextlib.ExitStack):
    """Owns what a trainer starts. When its block ends, the run is saved and the workers are ended.

    Only a `data_parallel` trainer is accepted under torchrun.
    """

    def __init__(
        self,
        algorithm: str,
        config: RunConfig,
        run_dir: Path | str | None,
        device: torch.device,
        data_parallel: bool = False,
    ) -> None:
        super().__init__()
        if not data_parallel:
            ranks.refuse()
        if config.side_by_side % ranks.launched():
            raise UsageError(
                f"--num-envs {config.side_by_side} does not divide among {ranks.launched()} ranks. Change either."
            )
        if ranks.launched() > 1 and config.values().get("eval_steps"):
            raise UsageError(
                "under torchrun, all ranks would wait for each evaluation. Drop --eval-steps, and use evaluate.py."
            )
        self._algorithm = algorithm
        self._config = config
        self._run_dir = None if run_dir is None else Path(run_dir)
        self._device = device

    def __enter__(self) -> Self:
        self._ranks = self.enter_context(ranks.joining(self._device))
        return self

    def start_envs(self, factory: EnvFactory, overlap: bool = False) -> VectorEnv:
        """The config's `num_envs` environments, or under torchrun this process's share of them."""
        num_envs = self._config.side_by_side
        if num_envs >= _MANY_ENVS and self._ranks.rank == 0:
            say(f"Starting    {num_envs} environments")
        return self.enter_context(ranks.ShardedVectorEnv(factory, num_envs, self._config.env_processes, overlap))

    def open_run(
        self, parts: Mapping[str, checkpoints.Stateful], networks: dict[str, dict[str, Any]], device_name: str
    ) -> Run:
        """Makes the run folder, or restores `parts` from it. `networks` has the `init_kwargs` of each, by its name."""
        for name in networks:
            obs_normaliser = getattr(parts[name], "obs_normaliser", None)
            if obs_normaliser is not None:
                obs_normaliser.ranks = self._ranks
        if self._ranks.world_size > 1:
            device_name = f"{self._ranks.world_size} ranks, each like {device_name}"
        kind = Follower if self._ranks.rank else Run
        run = kind(self._algorithm, self._config, self._run_dir, parts, networks, device_name, self._ranks)
        return self.enter_context(run)
