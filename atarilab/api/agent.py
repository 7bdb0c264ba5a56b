"""A trained agent as a Python object."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from atarilab import launcher
from atarilab.api import top_level
from atarilab.errors import UsageError, suggest
from atarilab.playing import players
from atarilab.runs import checkpoints
from atarilab.storage import files


def _in_python_words(error: UsageError) -> UsageError:
    return UsageError(str(error).replace("--allow-import", "allow_import=True").replace("--best", "best=True"))


class _Batch(NamedTuple):
    """What the caller gave, as a batch on the agent's device."""

    obs: Tensor
    starts: Tensor
    was_single: bool
    was_tensor: bool

    def answer(self, compute: Callable[[Tensor, Tensor], Tensor]) -> Any:
        """`compute(obs, starts)`, in the form that the observations came in."""
        with torch.set_grad_enabled(self.was_tensor and torch.is_grad_enabled()):
            result = compute(self.obs, self.starts)
            result = result[0] if self.was_single else result
        return result if self.was_tensor else result.cpu().numpy()


class Agent:
    """What `atarilab.load` returns.

    Its methods take one observation or a batch, as `make_env()` gives them. For a torch tensor, `values` and `features`
    return a tensor that gradients flow through. `starts`, a bool or one for each row, marks the observations that open
    an episode: there a recurrent policy forgets. Only `act` moves its memory on.
    """

    def __init__(self, checkpoint: checkpoints.Checkpoint, device: str, allow_import: bool, seed: int) -> None:
        self.config: dict[str, Any] = checkpoint.config
        """The settings that it was trained with."""
        self.step = checkpoint.step
        self.path = checkpoint.file
        self._checkpoint = checkpoint
        self._allow_import = allow_import
        self._random = np.random.default_rng(seed)
        with top_level.visible(), torch.random.fork_rng(devices=[]):  # building layers draws random numbers
            self.device: torch.device = launcher.load("utils").pick_device(device)
            self._envs = launcher.load("envs")
            models = launcher.load("models")
            self.network: nn.Module = models.load_network(checkpoint, self.device, allow_import)
            """The torch module, in eval mode."""
            self._player: Any = None
            if hasattr(self.network, "player"):
                self._player = models.load_player(
                    checkpoint, self.device, show_bonus=False, allow_import=allow_import, network=self.network
                )
        self._obs_shape = next(iter(checkpoint.init_kwargs.values())).get("obs_shape")
        self._is_fresh = True

    def __repr__(self) -> str:
        return f"<Agent: {self._checkpoint.trained_by.label} on {self.config.get('env')}, step {self.step:,}>"

    @property
    def obs_shape(self) -> tuple[int, ...]:
        """Of one observation."""
        if self._obs_shape is None:
            with self.make_env() as env:
                self._obs_shape = env.observation_space.shape
        assert self._obs_shape is not None
        return tuple(self._obs_shape)

    def make_env(self, render_mode: str | None = None, **protocol: Any) -> gymnasium.Env[Any, Any]:
        """Its environment, under the protocol of its training but for any changes, such as `sticky_prob=0`."""
        try:
            env_id = self._checkpoint.env_id(self._allow_import)
        except UsageError as error:
            raise _in_python_words(error) from None
        trained = self._envs.EnvConfig.subset_of(self.config)
        return self._envs.make_env(env_id, self._envs.EnvConfig.from_values(trained.values() | protocol), render_mode)

    def reset(self, seed: int | None = None) -> None:
        """Makes the next observations open episodes. A `seed` makes the actions that follow repeatable."""
        self._is_fresh = True
        if seed is not None:
            self._random = np.random.default_rng(seed)

    def act(self, obs: Any, starts: Any = False, *, deterministic: bool = False) -> Any:
        """An action for each observation, chosen as evaluate.py does, or if `deterministic` the most preferred."""
        batch = self._batch(obs, starts)
        decision = self._require_player().act(
            batch.obs.detach().cpu().numpy(), batch.starts.cpu().numpy(), self._random
        )
        self._is_fresh = False
        actions = decision.most_preferred() if deterministic else decision.actions
        if not batch.was_single:
            return actions
        return actions[0].item() if actions.ndim == 1 else actions[0]

    def values(self, obs: Any, starts: Any = False) -> Any:
        """A Q-network's [B, actions], or a critic's [B, streams]: the game's reward, then the bonus if it had one."""
        player = self._require_player()
        if not hasattr(player, "values"):
            raise UsageError(
                f"{type(player).__name__}, which {type(self.network).__name__}.player() returns, has no method "
                "values(obs, starts). Give it one, as those of atarilab.playing.players have."
            )
        return self._batch(obs, starts).answer(player.values)

    def features(self, obs: Any, starts: Any = False, *, layer: str = "encoder") -> Any:
        """[B, ...] The output of `layer`, which is any name in `network.named_modules()`."""
        modules = {name: module for name, module in self.network.named_modules() if name}
        if layer not in modules:
            parts = ", ".join(name for name, _ in self.network.named_children())
            raise UsageError(
                f"{type(self.network).__name__} has no layer {layer!r}.{suggest(layer, modules)} "
                f"Give layer= one of {parts}, or a module within those."
            )

        def output_of_layer(obs: Tensor, starts: Tensor) -> Tensor:
            outputs: list[Tensor] = []

            def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
                first = output[0] if isinstance(output, tuple) else output
                outputs.append(first.clone())  # a ReLU may follow in place

            with modules[layer].register_forward_hook(keep):
                self._forward(obs, starts)
            if not outputs:
                raise UsageError(f"{type(self.network).__name__} does not call its {layer!r}. Choose another layer.")
            has_time_axis = isinstance(self._player, players.PolicyPlayer) and outputs[0].shape[:-1] == (1, len(obs))
            return outputs[0][0] if has_time_axis else outputs[0]

        return self._batch(obs, starts).answer(output_of_layer)

    def _require_player(self) -> Any:
        if self._player is None:
            raise UsageError(
                f"{type(self.network).__name__} does not say how it plays. Give it a player() method, as models.py has."
            )
        return self._player

    def _forward(self, obs: Tensor, starts: Tensor) -> None:
        if hasattr(self._player, "values"):
            self._player.values(obs, starts)
            return
        try:
            inspect.signature(self.network.forward).bind(obs)
        except TypeError:
            raise UsageError(
                f"{type(self.network).__name__}.forward() takes more than observations. "
                "Give it a player() that has a method values(obs, starts), as in atarilab.playing.players."
            ) from None
        self.network(obs)

    def _batch(self, obs: Any, starts: Any) -> _Batch:
        if isinstance(obs, tuple) and obs and isinstance(obs[-1], dict):
            raise UsageError("this is all that reset() or step() returned. Pass its first item, the observation.")
        was_tensor = isinstance(obs, Tensor)
        tensor = obs if was_tensor else torch.from_numpy(np.array(obs, order="C"))
        was_single = tensor.shape == self.obs_shape
        if not (was_single or (tensor.shape[1:] == self.obs_shape and tensor.numel())):
            raise UsageError(
                f"this agent takes an observation of shape {self.obs_shape} or a batch of them, "
                f"not {tuple(tensor.shape)}. Its make_env() gives such observations."
            )
        tensor = tensor[None] if was_single else tensor
        tensor = tensor.to(self.device, torch.uint8 if tensor.dtype == torch.uint8 else torch.float32)
        opening = torch.as_tensor(starts, dtype=torch.bool, device=self.device)
        if opening.shape not in ((), (len(tensor),)):
            raise UsageError(f"starts must be a bool or {len(tensor)} of them, and has shape {tuple(opening.shape)}.")
        opening = opening.expand(len(tensor)) | self._is_fresh
        return _Batch(obs=tensor, starts=opening, was_single=was_single, was_tensor=was_tensor)


def _find(name: str) -> Path:
    """A path that exists wins over a shipped agent's name."""
    path = files.expand(name)
    shipped = {file.stem: file for file in sorted((launcher.scripts_folder() / "pretrained").glob("*.pt"))}
    if path.exists():
        return path
    stem = path.name.removesuffix(".pt")
    if stem in shipped and path.parent in (Path(), Path("pretrained")):
        return shipped[stem]
    raise UsageError(
        f"{name} does not exist.{suggest(stem, shipped)} "
        f"Name a run folder, a checkpoint file or a shipped agent: {', '.join(shipped)}."
    )


def load(
    source: str | os.PathLike[str],
    *,
    best: bool = False,
    device: str | torch.device = "cpu",
    allow_import: bool = False,
    seed: int = 0,
) -> Agent:
    """The agent of a run folder or a checkpoint file, or a shipped one such as "pong-ppo".

    `best` takes a run's best checkpoint, not its latest. `allow_import` lets it run the code of the checkpoint's own
    network, environment or bonus: only if you trust it. `seed` seeds the agent's choices.
    """
    try:
        checkpoint, _ = checkpoints.locate(_find(os.fspath(source)), best)
        return Agent(checkpoint, device=str(device), allow_import=allow_import, seed=seed)
    except UsageError as error:
        raise _in_python_words(error) from None
