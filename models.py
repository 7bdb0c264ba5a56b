"""The agents' networks, and rebuilding one from a checkpoint.

Shapes: T time, B batch, A actions, K value streams. Each network keeps its constructor's arguments as `blueprint`,
which checkpoints store, so that nothing else is needed to rebuild it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atarilab.analysis import players
from atarilab.errors import UsageError
from atarilab.exploration.rnd import Rnd
from atarilab.learning import encoders, layers, normalisers, q_heads
from atarilab.learning.dense import Linear
from atarilab.runs.checkpoints import Checkpoint

_TRUNK_WIDTH, _CNN_WIDTH = 256, 448
_RND_SLOPE = 0.2


class PolicyOutput(NamedTuple):
    """What an actor-critic computes."""

    log_probs: Tensor
    """[T, B, A]"""
    values: Tensor
    """[T, B, K]: the game's stream, then the bonus's if there is one."""
    state: Tensor
    """[B, state_size], after the last step."""


def _embed(obs: Tensor, encoder: nn.Module, whitener: nn.Module | None, trunk: nn.Module) -> Tensor:
    """[T, B, ...] -> [T, B, width]."""
    by_env = obs.transpose(0, 1)  # the encoder is fastest when each sample resembles the one before it
    return trunk(encoder(by_env.flatten(0, 1), whitener)).unflatten(0, by_env.shape[:2]).transpose(0, 1)


class PpoPolicy(nn.Module):
    """The policy of Burda et al. (2018), as in their released code: CNN or GRU, with a value head per stream."""

    def __init__(
        self,
        obs_shape: Sequence[int],
        num_actions: int,
        encoder: str,
        recurrent: bool,
        heads: str,
        streams: int,
        whitening: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.blueprint: dict[str, Any] = {
            "obs_shape": list(obs_shape),
            "num_actions": num_actions,
            "encoder": encoder,
            "recurrent": recurrent,
            "heads": heads,
            "streams": streams,
            "whitening": whitening,
        }
        self.whitener = normalisers.Whitener(**whitening) if whitening else None
        self.encoder = layers.orthogonal(encoders.build(encoder, obs_shape))
        trunk = [Linear(self.encoder.num_features, _TRUNK_WIDTH), nn.ReLU()]
        width = _TRUNK_WIDTH
        if heads == "residual" and not recurrent:
            trunk, width = [*trunk, Linear(_TRUNK_WIDTH, _CNN_WIDTH), nn.ReLU()], _CNN_WIDTH
        self.trunk = layers.orthogonal(nn.Sequential(*trunk))
        self.gru = layers.orthogonal(layers.GRU(width, width), 1.0) if recurrent else None
        self.state_size = width if recurrent else 0

        def head(outputs: int) -> nn.Sequential:
            hidden = [layers.orthogonal(layers.Residual(width), 0.1)] if heads == "residual" else []
            return nn.Sequential(*hidden, layers.orthogonal(Linear(width, outputs), 0.01))

        self.actor, self.critic = head(num_actions), head(streams)

    def forward(self, obs: Tensor, state: Tensor, starts: Tensor) -> PolicyOutput:
        """obs [T, B, ...], state [B, state_size], starts [T, B] (the observation opens an episode)."""
        x = _embed(obs, self.encoder, self.whitener, self.trunk)
        if self.gru is not None:
            x, state = self.gru(x, state, starts)
        return PolicyOutput(self.actor(x).float().log_softmax(-1), self.critic(x).float(), state.float())


class A3cPolicy(nn.Module):
    """The actor-critic of Mnih et al. (2016). Torch's default initialisation is the paper's: +-1 / sqrt(inputs)."""

    def __init__(
        self, obs_shape: Sequence[int], num_actions: int, encoder: str, lstm: bool, whitening: dict[str, Any] | None
    ) -> None:
        super().__init__()
        self.blueprint: dict[str, Any] = {
            "obs_shape": list(obs_shape),
            "num_actions": num_actions,
            "encoder": encoder,
            "lstm": lstm,
            "whitening": whitening,
        }
        self.whitener = normalisers.Whitener(**whitening) if whitening else None
        self.encoder = encoders.build(encoder, obs_shape)
        self.trunk = nn.Sequential(Linear(self.encoder.num_features, _TRUNK_WIDTH), nn.ReLU())
        self.lstm = layers.LSTM(_TRUNK_WIDTH, _TRUNK_WIDTH) if lstm else None
        self.state_size = self.lstm.state_size if self.lstm else 0
        self.actor, self.critic = Linear(_TRUNK_WIDTH, num_actions), Linear(_TRUNK_WIDTH, 1)

    def forward(self, obs: Tensor, state: Tensor, starts: Tensor) -> PolicyOutput:
        """As `PpoPolicy.forward`."""
        x = _embed(obs, self.encoder, self.whitener, self.trunk)
        if self.lstm is not None:
            x, state = self.lstm(x, state, starts)
        return PolicyOutput(self.actor(x).log_softmax(-1), self.critic(x), state)


def build_rnd(frame_shape: Sequence[int], encoder: str, features: int, clip: float) -> Rnd:
    """RND's target, and a predictor that is two dense layers deeper."""

    def network(depth: int) -> encoders.Network:
        convs = encoders.build(encoder, frame_shape, _RND_SLOPE)
        dense: list[nn.Module] = [Linear(convs.num_features, features)]
        for _ in range(depth - 1):
            dense += [nn.ReLU(), Linear(features, features)]
        return layers.orthogonal(encoders.Network(convs, *dense))

    return Rnd(network(1), network(3), frame_shape, clip)


class QNetwork(nn.Module):
    """An encoder, one or two dense streams (noisy if `sigma0` is above 0), and a head that reads their outputs."""

    def __init__(
        self,
        obs_shape: Sequence[int],
        num_actions: int,
        encoder: str,
        hidden: int,
        dueling: bool,
        sigma0: float,
        head: dict[str, Any],
    ) -> None:
        super().__init__()
        self.blueprint: dict[str, Any] = {
            "obs_shape": list(obs_shape),
            "num_actions": num_actions,
            "encoder": encoder,
            "hidden": hidden,
            "dueling": dueling,
            "sigma0": sigma0,
            "head": head,
        }
        self.encoder = encoders.build(encoder, obs_shape)
        self.head = q_heads.build(self.encoder.num_features, **head)

        def dense(inputs: int, outputs: int) -> nn.Linear:
            return layers.NoisyLinear(inputs, outputs, sigma0) if sigma0 else Linear(inputs, outputs)

        def stream(rows: int) -> nn.Sequential:
            last = dense(hidden, rows * self.head.size)
            return nn.Sequential(
                dense(self.encoder.num_features, hidden), nn.ReLU(), last, nn.Unflatten(-1, (rows, -1))
            )

        self.advantage = stream(num_actions)
        self.value = stream(1) if dueling else None

    def forward(self, obs: Tensor) -> q_heads.Estimate:
        """obs [B, ...]."""
        return self.estimate(self.encoder(obs))

    def estimate(self, features: Tensor) -> q_heads.Estimate:
        """The rest of the pass, from the encoder's features [B, F]."""
        x, taus = self.head.embed(features)
        outputs = self.advantage(x)  # [B, samples, A, size], where samples or size is 1
        if self.value is not None:
            outputs = self.value(x) + outputs - outputs.mean(2, keepdim=True)
        return self.head.estimate(outputs.transpose(1, 2).flatten(2), taus)

    @torch.no_grad()
    def mean_sigma(self) -> float:
        """The size of the noise: the mean over the noisy layers of their weights' mean |sigma|."""
        sizes = [layer.weight_sigma.abs().mean() for layer in self.modules() if isinstance(layer, layers.NoisyLinear)]
        return float(torch.stack(sizes).mean())


def place(network: layers.M, device: torch.device) -> layers.M:
    """Moves a network to `device`, with its convolutions channels-last."""
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def load_player(checkpoint: Checkpoint, device: torch.device, with_bonus: bool = True) -> players.Player:
    """The agent in a checkpoint, ready to play."""

    def rebuild(name: str, build: Any) -> Any:
        try:
            network = build(**checkpoint.blueprints[name])
            network.load_state_dict(checkpoint.parts[name])
        except (KeyError, TypeError, RuntimeError):
            raise UsageError(f"the checkpoint's {name} does not fit models.py. Use the code that trained it.") from None
        return place(network, device).eval()

    if checkpoint.algorithm == "rnd":
        rnd = rebuild("rnd", build_rnd) if with_bonus and "rnd" in checkpoint.blueprints else None
        return players.PolicyPlayer(rebuild("policy", PpoPolicy), device, rnd)
    if checkpoint.algorithm == "a3c":
        return players.PolicyPlayer(rebuild("policy", A3cPolicy), device)
    if checkpoint.algorithm == "dqn":
        return players.QPlayer(rebuild("online", QNetwork), device, checkpoint.config["eval_epsilon"])
    raise UsageError(f"this atarilab cannot play a {checkpoint.algorithm!r} checkpoint. Upgrade it.")
