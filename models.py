"""The agents' networks, and rebuilding one from a checkpoint.

Shapes: T time, B batch, A actions, K value streams. Each network keeps its constructor's arguments as `init_kwargs`,
which checkpoints store, so that nothing else is needed to rebuild it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atarilab.errors import UsageError
from atarilab.exploration import catalogue, optimism
from atarilab.exploration.settings import ReplayBonusConfig
from atarilab.kernels.dense import Linear
from atarilab.learning import distributions, encoders, layers, normalisers, q_heads
from atarilab.playing import players
from atarilab.runs.checkpoints import Checkpoint

_TRUNK_WIDTH = 256
_CNN_WIDTH = 448


class PolicyOutput(NamedTuple):
    """What an actor-critic computes."""

    distribution: distributions.Distribution
    """Over actions [T, B], or [T, B, D] if they are continuous."""
    values: Tensor
    """[T, B, K]: the game's stream, then the bonus's if there is one."""
    state: Tensor
    """[B, state_size], after the last step."""


def _embed(obs: Tensor, encoder: nn.Module, obs_normaliser: nn.Module | None, trunk: nn.Module) -> Tensor:
    """[T, B, ...] -> [T, B, width]."""
    by_env = obs.transpose(0, 1)  # the encoder is fastest when each sample resembles the one before it
    return trunk(encoder(by_env.flatten(0, 1), obs_normaliser)).unflatten(0, by_env.shape[:2]).transpose(0, 1)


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
        continuous: bool = False,
    ) -> None:
        super().__init__()
        self.init_kwargs: dict[str, Any] = {
            "obs_shape": list(obs_shape),
            "num_actions": num_actions,
            "encoder": encoder,
            "recurrent": recurrent,
            "heads": heads,
            "streams": streams,
            "whitening": whitening,
            "continuous": continuous,
        }
        self.obs_normaliser = normalisers.ObsNormaliser(**whitening) if whitening else None
        self.encoder = layers.orthogonal(encoders.build(encoder, obs_shape))
        trunk = [Linear(self.encoder.num_features, _TRUNK_WIDTH), nn.ReLU()]
        width = _TRUNK_WIDTH
        if heads == "residual" and not recurrent:
            trunk = [*trunk, Linear(_TRUNK_WIDTH, _CNN_WIDTH), nn.ReLU()]
            width = _CNN_WIDTH
        self.trunk = layers.orthogonal(nn.Sequential(*trunk))
        self.gru = layers.orthogonal(layers.GRU(width, width), 1.0) if recurrent else None
        self.state_size = width if recurrent else 0

        def head(outputs: int) -> nn.Sequential:
            hidden = [layers.orthogonal(layers.Residual(width), 0.1)] if heads == "residual" else []
            return nn.Sequential(*hidden, layers.orthogonal(Linear(width, outputs), 0.01))

        self.actor = head(num_actions)
        self.critic = head(streams)
        self.log_std = nn.Parameter(torch.zeros(num_actions)) if continuous else None

    def forward(self, obs: Tensor, state: Tensor, starts: Tensor) -> PolicyOutput:
        """obs [T, B, ...], state [B, state_size], starts [T, B] (the observation opens an episode)."""
        x = _embed(obs, self.encoder, self.obs_normaliser, self.trunk)
        if self.gru is not None:
            x, state = self.gru(x, state, starts)
        return PolicyOutput(
            distributions.read(self.actor(x).float(), self.log_std), self.critic(x).float(), state.float()
        )


class A3cPolicy(nn.Module):
    """The actor-critic of Mnih et al. (2016). Torch's default initialisation is the paper's: +-1 / sqrt(inputs)."""

    def __init__(
        self,
        obs_shape: Sequence[int],
        num_actions: int,
        encoder: str,
        lstm: bool,
        whitening: dict[str, Any] | None,
        continuous: bool = False,
    ) -> None:
        super().__init__()
        self.init_kwargs: dict[str, Any] = {
            "obs_shape": list(obs_shape),
            "num_actions": num_actions,
            "encoder": encoder,
            "lstm": lstm,
            "whitening": whitening,
            "continuous": continuous,
        }
        self.obs_normaliser = normalisers.ObsNormaliser(**whitening) if whitening else None
        self.encoder = encoders.build(encoder, obs_shape)
        self.trunk = nn.Sequential(Linear(self.encoder.num_features, _TRUNK_WIDTH), nn.ReLU())
        self.lstm = layers.LSTM(_TRUNK_WIDTH, _TRUNK_WIDTH) if lstm else None
        self.state_size = self.lstm.state_size if self.lstm else 0
        self.actor = Linear(_TRUNK_WIDTH, num_actions)
        self.critic = Linear(_TRUNK_WIDTH, 1)
        self.log_std = nn.Parameter(torch.zeros(num_actions)) if continuous else None

    def forward(self, obs: Tensor, state: Tensor, starts: Tensor) -> PolicyOutput:
        """As `PpoPolicy.forward`."""
        x = _embed(obs, self.encoder, self.obs_normaliser, self.trunk)
        if self.lstm is not None:
            x, state = self.lstm(x, state, starts)
        return PolicyOutput(distributions.read(self.actor(x), self.log_std), self.critic(x), state)


class QNetwork(nn.Module):
    """An encoder, one or two dense streams (noisy if `sigma0` is above 0), and a head that reads their outputs.

    With K `members` (bootstrapped heads: Osband et al., 2016) each has its own streams, and an estimate has K * B rows,
    member by member. A `prior_scale` adds to each a frozen random network of the same shape (Osband et al., 2018).
    With `shared_hidden` one hidden layer feeds them all, and a stream is only its last layer.
    """

    def __init__(
        self,
        obs_shape: Sequence[int],
        num_actions: int,
        encoder: str,
        hidden: int,
        dueling: bool,
        sigma0: float,
        head: dict[str, Any],
        members: int = 1,
        prior_scale: float = 0.0,
        shared_hidden: bool = False,
    ) -> None:
        super().__init__()
        self.init_kwargs: dict[str, Any] = {
            "obs_shape": list(obs_shape),
            "num_actions": num_actions,
            "encoder": encoder,
            "hidden": hidden,
            "dueling": dueling,
            "sigma0": sigma0,
            "head": head,
            "members": members,
            "prior_scale": prior_scale,
            **({"shared_hidden": True} if shared_hidden else {}),  # or it would differ from blueprints that lack it
        }
        self.members = members
        self._prior_scale = prior_scale
        self.encoder = encoders.build(encoder, obs_shape)
        self.head = q_heads.build(self.encoder.num_features, **head)

        def dense(inputs: int, outputs: int) -> nn.Linear:
            return layers.NoisyLinear(inputs, outputs, sigma0) if sigma0 else Linear(inputs, outputs)

        def hidden_layer() -> list[nn.Module]:
            return [dense(self.encoder.num_features, hidden), nn.ReLU()]

        def stream(rows: int) -> nn.Sequential:
            last = dense(hidden, rows * self.head.size), nn.Unflatten(-1, (rows, -1))
            return nn.Sequential(*([] if shared_hidden else hidden_layer()), *last)

        def streams(rows: int) -> nn.Module:
            return stream(rows) if members == 1 else layers.SideBySide(stream(rows) for _ in range(members))

        self.shared = nn.Sequential(*hidden_layer()) if shared_hidden else None
        self.advantage = streams(num_actions)
        self.value = streams(1) if dueling else None
        self.prior = None
        if prior_scale:
            plain: dict[str, Any] = {"sigma0": 0.0, "head": {"kind": "q"}, "prior_scale": 0.0}
            self.prior = QNetwork(**self.init_kwargs | plain).requires_grad_(False)

    def forward(self, obs: Tensor) -> q_heads.Estimate:
        """obs [B, ...]."""
        return self.estimate(*self.encode(obs))

    def encode(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The part of the pass that draws no noise: features [B, F], and the prior's share of Q [K * B, A]."""
        return self.encoder(obs), None if self.prior is None else self._prior_scale * self.prior(obs).q

    def estimate(self, features: Tensor, prior: Tensor | None) -> q_heads.Estimate:
        """The rest of the pass."""
        if self.shared is None:
            x, taus = self.head.embed(layers.scale_gradient(features, 1 / self.members))
        else:
            x, taus = self.head.embed(features)
            x = layers.scale_gradient(self.shared(x), 1 / self.members)
        outputs = self.advantage(x)  # [K * B, samples, A, size], where samples or size is 1
        if self.value is not None:
            outputs = self.value(x) + outputs - outputs.mean(2, keepdim=True)
        outputs = outputs.transpose(1, 2).flatten(2)
        if taus is not None and self.members > 1:
            taus = taus.expand(len(features), -1).repeat(self.members, 1)
        return self.head.estimate(outputs if prior is None else outputs + prior[..., None], taus)

    def by_member(self, rows: Tensor) -> Tensor:
        """[K * B, ...] -> [K, B, ...]."""
        return rows.unflatten(0, (self.members, -1))

    @torch.no_grad()
    def start_at(self, value: float) -> None:
        """Sets the last biases, so that every Q-value starts near `value`."""
        streams: Any = self.value or self.advantage
        for stream in streams if self.members > 1 else [streams]:
            stream[-2].bias.fill_(value)

    @torch.no_grad()
    def mean_sigma(self) -> float:
        """The size of the noise: the mean over the noisy layers of their weights' mean |sigma|."""
        sizes = [layer.weight_sigma.abs().mean() for layer in self.modules() if isinstance(layer, layers.NoisyLinear)]
        return float(torch.stack(sizes).mean())

    @torch.no_grad()
    def dead_units(self, obs: Tensor) -> float:
        """The share of the hidden units under the advantages that are 0 for all of obs [B, ...], without noise."""
        streams: Any = self.advantage if self.members > 1 else [self.advantage]
        hidden_layers = [stream[:2] for stream in streams] if self.shared is None else [self.shared]
        was_training = self.training
        self.eval()
        x, _ = self.head.embed(self.encoder(obs))
        peaks = torch.stack([layer(x).amax((0, 1)) for layer in hidden_layers])
        self.train(was_training)
        return float((peaks == 0).float().mean())


def place(network: layers.M, device: torch.device) -> layers.M:
    """Moves a network to `device`, with its convolutions channels-last."""
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def load_player(
    checkpoint: Checkpoint, device: torch.device, show_bonus: bool = True, allow_import: bool = False
) -> players.Player:
    """The agent in a checkpoint, ready to play. A user's own bonus is loaded only with `allow_import`."""

    def rebuild(name: str, build: Any) -> Any:
        try:
            network = build(**checkpoint.init_kwargs[name])
            network.load_state_dict(checkpoint.parts[name])
        except (KeyError, TypeError, RuntimeError):
            raise UsageError(f"the checkpoint's {name} does not fit models.py. Use the code that trained it.") from None
        return place(network, device).eval()

    config = ReplayBonusConfig.subset_of(checkpoint.config)
    bonus = None
    if "bonus" in checkpoint.init_kwargs and (show_bonus or config.eval_optimism):
        name = checkpoint.init_kwargs["bonus"]["settings"]["bonus"]
        if allow_import or name in catalogue.BUILT_IN:
            bonus = rebuild("bonus", catalogue.build)
        elif config.eval_optimism:
            raise UsageError(
                f"this agent acts on the bonus {name!r}, which runs a file. If you trust it: --allow-import."
            )
    player: players.Player
    if checkpoint.algorithm in ("rnd", "route", "a3c"):
        kind = A3cPolicy if checkpoint.algorithm == "a3c" else PpoPolicy
        player = players.PolicyPlayer(rebuild("policy", kind), device)
    elif checkpoint.algorithm == "dqn":
        added = optimism.in_evaluation(config, bonus)
        player = players.QPlayer(rebuild("online", QNetwork), device, checkpoint.config["eval_epsilon"], added)
    else:
        raise UsageError(f"this atarilab cannot play a {checkpoint.algorithm!r} checkpoint. Upgrade it.")
    return players.ShowingBonus(player, bonus, device) if bonus is not None and show_bonus else player
