"""The agents' networks, and rebuilding one from a checkpoint.

Shapes: T time, B batch, A actions, K value streams.
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from atarilab import compat
from atarilab.compat import formats
from atarilab.config.settings import Formerly, OneOf, Settings, Switch
from atarilab.environments.layouts import Layout
from atarilab.errors import UsageError
from atarilab.exploration import catalogue, optimism
from atarilab.exploration.bonus import Bonus
from atarilab.exploration.settings import ReplayBonusConfig
from atarilab.kernels.cpu_graphs import graphed
from atarilab.kernels.dense import Linear
from atarilab.learning import distributions, encoders, layers, normalisers, precision, q_heads
from atarilab.playing import players
from atarilab.playing.tile_player import TilePlayer
from atarilab.routes import tiles
from atarilab.routes.tile_encoder import TileEncoder
from atarilab.runs import bonus_files, networks
from atarilab.runs.checkpoints import Checkpoint

_TRUNK_WIDTH = 256
_CNN_WIDTH = 448


def nature(channels: int) -> nn.Sequential:
    """Mnih et al. (2015)."""
    return nn.Sequential(
        nn.Conv2d(channels, 32, kernel_size=8, stride=4),
        nn.ReLU(),
        nn.Conv2d(32, 64, kernel_size=4, stride=2),
        nn.ReLU(),
        nn.Conv2d(64, 64, kernel_size=3, stride=1),
        nn.ReLU(),
    )


def rnd(channels: int) -> nn.Sequential:
    """The policy's in the code of Burda et al. (2018)."""
    return nn.Sequential(
        nn.Conv2d(channels, 32, kernel_size=8, stride=4),
        nn.ReLU(),
        nn.Conv2d(32, 64, kernel_size=4, stride=2),
        nn.ReLU(),
        nn.Conv2d(64, 64, kernel_size=4, stride=1),
        nn.ReLU(),
    )


def small(channels: int) -> nn.Sequential:
    """A3C's (Mnih et al., 2016)."""
    return nn.Sequential(
        nn.Conv2d(channels, 16, kernel_size=8, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=4, stride=2),
        nn.ReLU(),
    )


def der(channels: int) -> nn.Sequential:
    """Data-efficient Rainbow's (van Hasselt et al., 2019)."""
    return nn.Sequential(
        nn.Conv2d(channels, 32, kernel_size=5, stride=5),
        nn.ReLU(),
        nn.Conv2d(32, 64, kernel_size=5, stride=5),
        nn.ReLU(),
    )


def tiny(channels: int) -> nn.Sequential:
    """For the maze of Rashid et al. (2020), and for any image that is too small for the others."""
    return nn.Sequential(
        nn.Conv2d(channels, 16, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 16, kernel_size=3, stride=2),
        nn.ReLU(),
    )


def impala(channels: int) -> nn.Sequential:
    """Impala's residual blocks as in Beyond The Rainbow: twice as wide, spectrally normalised, and pooled to 6x6."""
    stack = nn.Sequential()
    for before, after in ((channels, 32), (32, 64), (64, 64)):
        stack.append(nn.Conv2d(before, after, kernel_size=3, padding=1))
        stack.append(nn.MaxPool2d(kernel_size=3, stride=2, padding=1))
        stack.append(layers.ResidualBlock(after))
        stack.append(layers.ResidualBlock(after))
    stack.append(nn.ReLU())
    stack.append(layers.AdaptiveMaxPool2d(6))
    return stack


ENCODERS: dict[str, Callable[[int], nn.Module]] = {
    "nature": nature,
    "rnd": rnd,
    "small": small,
    "der": der,
    "tiny": tiny,
    "impala": impala,
}
"""What --encoder and --bonus-encoder choose from, in every trainer. The layers get frames that are scaled to [0, 1]."""

_STOCK_ENCODERS = dict(ENCODERS)  # before any script has added or replaced one

EncoderName = Annotated[str, OneOf(ENCODERS)]
PpoEncoderName = Annotated[str, OneOf(collections.ChainMap[str, Any]({tiles.NAME: None}, ENCODERS))]
"""Those, or the one that needs a route's landmarks."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig(Settings):
    """How frames reach an encoder."""

    pad_frames: Annotated[Switch, Formerly("off")] = "auto"
    """Add zeros below and to the right of a frame whose edge the encoder would not read. auto: always, except where
    the encoder's own paper leaves that edge unread (der at 84x84, tiny at 24x24)."""


def make_encoder(
    name: str, obs_shape: Sequence[int], slope: float = 0.0, pad_frames: str = "auto", layout: Layout | None = None
) -> encoders.Encoder:
    """From obs [B, ...] to features [B, num_features]. Vectors get one dense layer in the place of convolutions."""
    if layout:
        return encoders.mixed(layout, obs_shape, lambda shape: make_encoder(name, shape, slope, pad_frames))
    return encoders.from_table(ENCODERS, name, obs_shape, slope, pad_frames)


class PolicyOutput(NamedTuple):
    """What an actor-critic computes."""

    distribution: distributions.Distribution
    """Over actions [T, B], or [T, B, D] if they are continuous or MultiDiscrete."""
    values: Tensor
    """[T, B, K]: the game's stream, then the bonus's if there is one."""
    state: Tensor
    """[B, state_size], after the last step."""


def _embed(obs: Tensor, encoder: nn.Module, obs_normaliser: nn.Module | None, trunk: nn.Module) -> Tensor:
    """[T, B, ...] -> [T, B, width]."""
    steps, games = obs.shape[:2]
    if games == 1:
        return trunk(encoder(obs.squeeze(1), obs_normaliser)).unsqueeze(1)
    by_env = obs.transpose(0, 1)  # the encoder is fastest when each sample resembles the one before it
    return trunk(encoder(by_env.flatten(0, 1), obs_normaliser)).unflatten(0, (games, steps)).transpose(0, 1)


class ActorCritic(nn.Module):
    """What the policies below have in common."""

    init_kwargs: dict[str, Any]
    critic: nn.Module
    value_kwargs: ClassVar[tuple[str, ...]] = ("streams",)
    """The constructor's arguments that shape the critic alone."""

    def load_without_values(self, state: Mapping[str, Any]) -> None:
        """For --init-from an agent that learned other rewards: takes its weights, but for the critic's."""
        self.load_state_dict({**state, **self.critic.state_dict(prefix="critic.")})

    def player(self, config: Mapping[str, Any], device: torch.device) -> players.Player:
        """How enjoy.py and evaluate.py play it."""
        return players.PolicyPlayer(self, device)


@networks.rebuildable
class PpoPolicy(ActorCritic):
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
        pad_frames: str = "off",
        layout: Layout | None = None,
        action_sizes: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.action_sizes = action_sizes
        self.obs_normaliser = normalisers.ObsNormaliser(**whitening) if whitening else None
        self.encoder: encoders.Encoder | TileEncoder
        if encoder == tiles.NAME:
            self.encoder = TileEncoder()
        else:
            self.encoder = layers.orthogonal(make_encoder(encoder, obs_shape, pad_frames=pad_frames, layout=layout))
        trunk = [Linear(self.encoder.num_features, _TRUNK_WIDTH), nn.ReLU()]
        width = _TRUNK_WIDTH
        if heads == "residual" and not recurrent:
            trunk += [Linear(_TRUNK_WIDTH, _CNN_WIDTH), nn.ReLU()]
            width = _CNN_WIDTH
        self.trunk = layers.orthogonal(nn.Sequential(*trunk))
        self.gru = layers.orthogonal(layers.GRU(width, width), 1.0) if recurrent else None
        self.state_size = width if recurrent else 0

        def head(outputs: int) -> nn.Sequential:
            hidden = [layers.orthogonal(layers.Residual(width), 0.1)] if heads == "residual" else []
            return nn.Sequential(*hidden, layers.orthogonal(layers.Output(width, outputs), 0.01))

        self.actor = head(num_actions)
        self.critic = head(streams)
        self.log_std = nn.Parameter(torch.zeros(num_actions)) if continuous else None

    def forward(self, obs: Tensor, state: Tensor, starts: Tensor) -> PolicyOutput:
        """obs [T, B, ...], state [B, state_size], starts [T, B] (the observation opens an episode)."""
        x = _embed(obs, self.encoder, self.obs_normaliser, self.trunk)
        if self.gru is not None:
            x, state = self.gru(x, state, starts)
        distribution = distributions.read(self.actor(x), self.log_std, self.action_sizes)
        return PolicyOutput(distribution, self.critic(x), state.float())

    def player(self, config: Mapping[str, Any], device: torch.device) -> players.Player:
        """How enjoy.py and evaluate.py play it."""
        if isinstance(self.encoder, TileEncoder):
            return TilePlayer(self, self.encoder, device)
        return super().player(config, device)


@networks.rebuildable
class A3cPolicy(ActorCritic):
    """The actor-critic of Mnih et al. (2016). Torch's default initialisation is the paper's: +-1 / sqrt(inputs)."""

    def __init__(
        self,
        obs_shape: Sequence[int],
        num_actions: int,
        encoder: str,
        lstm: bool,
        whitening: dict[str, Any] | None,
        continuous: bool = False,
        pad_frames: str = "off",
        layout: Layout | None = None,
        action_sizes: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.action_sizes = action_sizes
        self.obs_normaliser = normalisers.ObsNormaliser(**whitening) if whitening else None
        self.encoder = make_encoder(encoder, obs_shape, pad_frames=pad_frames, layout=layout)
        encoders.for_one_game(self.encoder, segments=True)
        self.trunk = nn.Sequential(Linear(self.encoder.num_features, _TRUNK_WIDTH), nn.ReLU())
        self.lstm = layers.LSTM(_TRUNK_WIDTH, _TRUNK_WIDTH) if lstm else None
        self.state_size = self.lstm.state_size if self.lstm else 0
        self.actor = Linear(_TRUNK_WIDTH, num_actions)
        self.critic = Linear(_TRUNK_WIDTH, 1)
        self.log_std = nn.Parameter(torch.zeros(num_actions)) if continuous else None

    @graphed
    def forward(self, obs: Tensor, state: Tensor, starts: Tensor) -> PolicyOutput:
        """As `PpoPolicy.forward`."""
        x = _embed(obs, self.encoder, self.obs_normaliser, self.trunk)
        if self.lstm is not None:
            x, state = self.lstm(x, state, starts)
        return PolicyOutput(distributions.read(self.actor(x), self.log_std, self.action_sizes), self.critic(x), state)


@networks.rebuildable
class QNetwork(nn.Module):
    """An encoder, one or two dense streams (noisy if `sigma0` is above 0), and a head that reads their outputs.

    With K `members` (bootstrapped heads: Osband et al., 2016) each has its own streams, and an estimate has K * B rows,
    member by member. A `prior_scale` adds to each a frozen random network of the same shape (Osband et al., 2018).
    With `shared_hidden` one hidden layer feeds them all, and a stream is only its last layer.
    """

    init_kwargs: dict[str, Any]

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
        pad_frames: str = "off",
        layout: Layout | None = None,
    ) -> None:
        super().__init__()
        self.members = members
        self._prior_scale = prior_scale
        self.encoder = encoders.for_one_game(make_encoder(encoder, obs_shape, pad_frames=pad_frames, layout=layout))
        self.head = q_heads.build(self.encoder.num_features, **head)

        def hidden_layer() -> list[nn.Module]:
            inputs = self.encoder.num_features
            return [layers.NoisyLinear(inputs, hidden, sigma0) if sigma0 else Linear(inputs, hidden), nn.ReLU()]

        def stream(rows: int) -> nn.Sequential:
            outputs = rows * self.head.size
            last = layers.NoisyOutput(hidden, outputs, sigma0) if sigma0 else layers.Output(hidden, outputs)
            before = [] if shared_hidden else hidden_layer()
            return nn.Sequential(*before, last, nn.Unflatten(-1, (rows, -1)))

        def streams(rows: int) -> nn.Module:
            return stream(rows) if members == 1 else layers.SideBySide(stream(rows) for _ in range(members))

        self.shared = nn.Sequential(*hidden_layer()) if shared_hidden else None
        self.advantage = streams(num_actions)
        self.value = streams(1) if dueling else None
        self.prior = None
        if prior_scale:
            plain: dict[str, Any] = {"sigma0": 0.0, "head": {"kind": "q"}, "prior_scale": 0.0}
            self.prior = QNetwork(**self.init_kwargs | plain).requires_grad_(False)

    @graphed
    def forward(self, obs: Tensor) -> q_heads.Estimate:
        """obs [B, ...]."""
        return self.estimate(*self.encode(obs))

    def encode(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The part of the pass that draws no noise: features [B, F], and the prior's share of Q [K * B, A]."""
        return self.encoder(obs), None if self.prior is None else self._prior_scale * self.prior(obs).q

    @graphed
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

    def player(self, config: Mapping[str, Any], device: torch.device, bonus: Bonus | None = None) -> players.Player:
        """How enjoy.py and evaluate.py play it. With --eval-optimism, the `bonus` adds to its Q-values."""
        added = optimism.in_evaluation(ReplayBonusConfig.subset_of(config), bonus)
        return players.QPlayer(self, device, config["eval_epsilon"], added, bonus)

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
        hidden_layers = [stream[:-2] for stream in streams] if self.shared is None else [self.shared]
        was_training = self.training
        self.eval()
        x, _ = self.head.embed(self.encoder(obs))
        peaks = torch.stack([layer(x).amax((0, 1)) for layer in hidden_layers])
        self.train(was_training)
        return float((peaks == 0).float().mean())


def place(network: layers.M, device: torch.device) -> layers.M:
    """Moves a network to `device`, with its convolutions channels-last."""
    precision.require_no_float64(network, device)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def make_bonus(**init_kwargs: Any) -> Bonus:
    """The bonus that `catalogue.init_kwargs` describes, with the encoders above."""
    return catalogue.build(**init_kwargs, make_encoder=make_encoder)


def load_network(checkpoint: Checkpoint, device: torch.device, allow_import: bool = False) -> Any:
    """The agent's network in a checkpoint, in eval mode. A user's own code is loaded only with `allow_import`."""
    name = next(iter(checkpoint.init_kwargs))
    kind = networks.find_class(checkpoint, name, sys.modules[__name__], allow_import)
    with networks.encoders_of(checkpoint, name, ENCODERS, _STOCK_ENCODERS, allow_import):
        return place(networks.rebuild(checkpoint, name, kind), device).eval()


def load_player(
    checkpoint: Checkpoint,
    device: torch.device,
    show_bonus: bool = True,
    allow_import: bool = False,
    *,
    network: Any = None,
) -> players.Player:
    """The agent in a checkpoint, ready to play. Give `network` if you have it from `load_network` already."""
    if network is None:
        network = load_network(checkpoint, device, allow_import)
    make_player = getattr(network, "player", None) or formats.player_of_released_network(network)
    if make_player is None:
        kind = type(network).__name__
        raise UsageError(f"{kind} does not say how it plays. Give it a player() method, as models.py has.")
    acts_on_bonus = checkpoint.config.get("eval_optimism", False)
    bonus = None
    if "settings" in checkpoint.init_kwargs.get("bonus", {}) and (show_bonus or acts_on_bonus):
        bonus_name = checkpoint.init_kwargs["bonus"]["settings"]["bonus"]
        runs_code = bonus_name not in catalogue.BUILT_IN or checkpoint.classes.get("bonus", {}).get("own_encoder")
        if allow_import or not runs_code:
            build = functools.partial(make_bonus, file=bonus_files.for_playing(checkpoint))
            with networks.encoders_of(checkpoint, "bonus", ENCODERS, _STOCK_ENCODERS, allow_import):
                bonus = place(networks.rebuild(checkpoint, "bonus", build), device).eval()
        elif acts_on_bonus:
            raise UsageError(
                f"this agent acts on the bonus {bonus_name!r}, which runs a file. If you trust it: --allow-import."
            )
    with_bonus = {"bonus": bonus} if acts_on_bonus else {}
    player = make_player(checkpoint.config, device, **with_bonus)
    return players.ShowingBonus(player, bonus, device) if bonus is not None and show_bonus else player


compat.keep_released_names(globals())
