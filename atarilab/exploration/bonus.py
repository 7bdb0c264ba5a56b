"""The interface between an exploration bonus and the trainers. Subclass `Bonus` to write your own."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from atarilab.compat import released_encoders
from atarilab.environments.layouts import Layout
from atarilab.errors import UsageError
from atarilab.exploration.settings import BonusConfig
from atarilab.learning import encoders
from atarilab.learning.normalisers import ObsNormaliser
from atarilab.storage import plain

_MODULE_FIELDS = {*vars(nn.Module()), "setup", "_stateful_at_first", "_settings_at_first"}


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a bonus is built from."""

    frame_shape: tuple[int, ...]
    """(C, H, W) for images, which are uint8, or (D,) for vectors, which are float32."""
    num_actions: int
    """0 if actions are continuous or MultiDiscrete."""
    per_action: bool
    """Pay for taking an action in a state, rather than for arriving in a state."""
    config: BonusConfig
    """Every setting of the run is an attribute of it, a field that a copied script has added too."""
    make_encoder: Callable[..., encoders.Encoder] | None = None
    """`models.make_encoder`, which the trainers hand in."""
    pad_frames: str = "off"
    """`--pad-frames`, for `encoder`."""
    obs_shape: tuple[int, ...] = ()
    """Of a whole observation: (S * C, H, W) for a stack of S frames. By default, `frame_shape`."""
    num_envs: int = 1
    """Environments that are played side by side."""
    settings: Any = None
    """An instance of the bonus's own `Settings`. None stands for its defaults."""
    layout: Layout | None = None
    """Of vectors that have images in them, which `atarilab.environments.layouts.split` takes out."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "obs_shape", self.obs_shape or self.frame_shape)

    def encoder(self, slope: float = 0.0, *, stacked: bool = False) -> encoders.Encoder:
        """A new `--bonus-encoder` for `States.frames` or, if `stacked`, `States.obs`. A `slope` makes it leaky."""
        make_encoder = self.make_encoder or released_encoders.build
        shape = self.obs_shape if stacked else self.frame_shape

        def make_part(part_shape: Sequence[int]) -> encoders.Encoder:
            return make_encoder(self.config.bonus_encoder, part_shape, slope, self.pad_frames)

        return encoders.mixed(self.layout, shape, make_part) if self.layout else make_part(shape)


class _Lazy:
    """A field that is given as a function is fetched when first read, so a bonus pays only for what it reads."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_fields", ()):
            raise AttributeError(f"these {type(self).__name__} have no {name!r}")
        value = self._fields[name]
        value = value() if callable(value) else value
        setattr(self, name, value)
        return value


class States(_Lazy):
    """B states."""

    frames: Tensor
    """[B, *frame_shape] The newest frame of each observation, on the training device."""
    obs: Tensor
    """[B, *obs_shape] The whole stack of frames, newest last, as the agent sees it."""
    keys: Tensor
    """[B] What `Bonus.key` gave for them, on the host."""
    envs: list[int]
    """In `Bonus.key` only: the environments that they come from."""
    starts: bool
    """In `Bonus.key` only: whether they open their episodes."""


class Transitions(_Lazy):
    """B steps. The tensors are on the training device."""

    state: States
    actions: Tensor
    """[B], or [B, D] if they are continuous or MultiDiscrete."""
    next_state: States
    """Where each step truly led, even if that ended its episode."""
    starts: Tensor
    """[B] The step is the first of its episode."""
    terminated: Tensor
    """[B] It ended its episode, by the game's rules."""
    truncated: Tensor
    """[B] It ended its episode, by a time limit."""
    episodic: Tensor
    """[B] In `Bonus.reward` and `Bonus.loss` only: what `Bonus.episodic` gave when they happened."""
    precomputed: Tensor | None
    """In `Bonus.loss` only: what `Bonus.precompute` gave for them, or None."""


class Bonus(nn.Module):
    """A reward for novelty. It must define `reward`, `episodic` or both.

    The trainer normalises and logs it, and saves parameters, buffers and plain attributes in its checkpoints.
    """

    per: ClassVar[tuple[str, ...]] = ("state",)
    """What it can be paid for: "state", "action" or both. Of both, train_dqn.py takes the first by default."""
    has_scale: ClassVar[bool] = False
    """Whether its size has a meaning, as 1 / sqrt(count) has. By default train_dqn.py then leaves it unnormalised."""
    Settings: ClassVar[Any] = None
    """A dataclass, whose fields become settings of the run. The field `ridge` of the class `E3B` is `--e3b-ridge`."""
    settings: Any
    """The run's instance of `Settings`, if there is such a class."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        if self.Settings is not None:
            self._settings_at_first = self.Settings() if setup.settings is None else setup.settings
            self.settings = copy.copy(self._settings_at_first)
        self.obs_normaliser: ObsNormaliser | None = None
        """If there is one, the trainer keeps its statistics up to date."""

    def reward(self, steps: Transitions) -> Tensor:
        """[B] The bonus of `steps` as things now stand. It must change nothing: a replayed step is asked again.

        By default, it is what `episodic` gave.
        """
        if not self.defines("episodic"):
            raise NotImplementedError
        return steps.episodic

    def episodic(self, steps: Transitions) -> Tensor:
        """[num_envs] A float for a new step of every environment, from a memory that this may change.

        It is called once for each step, in order, after `visit`, and row b is always environment b. Clear a memory
        where `steps.starts`. The float is stored with the step, and comes back as `steps.episodic`.
        """
        raise NotImplementedError

    def key(self, states: States) -> Tensor:
        """[B] An int64 for each state. It is computed once, when the state is seen, and stored with it."""
        return torch.zeros(len(states.envs), dtype=torch.long)

    def visit(self, steps: Transitions) -> None:
        """Notes a new step of every environment. It is called once for each, in order, before their `reward`."""

    def loss(self, steps: Transitions) -> Tensor:
        """[B] If this is defined, the trainer minimises its mean over fresh steps, in the bonus's parameters."""
        raise NotImplementedError

    def precompute(self, steps: Transitions) -> Tensor | None:
        """[B, ...] A part of `loss` that training does not change, so that PPO's epochs can share it."""
        return None

    def counts(self, states: States) -> Tensor:
        """[B, A] How often each action has been taken in each state. OPIQ's optimism needs this."""
        raise NotImplementedError

    def metrics(self) -> dict[str, float]:
        """More to log, each as bonus/NAME."""
        return {}

    @classmethod
    def defines(cls, method: str) -> bool:
        """Whether this class has its own `method`."""
        found = getattr(cls, method)
        return callable(found) and found is not getattr(Bonus, method)

    def trained_parameters(self) -> list[nn.Parameter]:
        """Those that the trainer's optimiser is given."""
        return [weight for weight in self.parameters() if weight.requires_grad and self.defines("loss")]

    @property
    def loose_kwargs(self) -> tuple[str, ...]:
        """The arguments of `catalogue.build` that may differ in a run that starts from this bonus's weights."""
        return ("run_settings", "obs_shape") if self.defines("episodic") else ("run_settings", "obs_shape", "num_envs")

    def get_extra_state(self) -> dict[str, Any]:
        skip = _MODULE_FIELDS
        if self.Settings is not None and isinstance(self.settings, self.Settings):
            if dataclasses.astuple(self.settings) != dataclasses.astuple(self._settings_at_first):
                raise UsageError(f"{type(self).__name__} has changed its settings. Keep what changes in an attribute.")
            skip = skip | {"settings"}
        state = plain.attributes(self, skip=skip)
        count = plain.count_stateful(state)
        if count > vars(self).setdefault("_stateful_at_first", count):
            raise UsageError(f"{type(self).__name__} has gained an object with a state_dict(). Make it in __init__.")
        return state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        plain.restore_attributes(self, state)


def checked(values: Any, count: int, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """What a method of a bonus gave for `count` samples, as a tensor on `device` (by default, the host)."""
    tensor = torch.as_tensor(values)
    if tensor.shape != (count,):  # [B, 1] would silently broadcast
        raise UsageError(f"the bonus gave shape {list(tensor.shape)} for {count} samples. It must give [{count}].")
    if dtype == torch.long and tensor.is_floating_point():
        fractional = tensor[tensor.long() != tensor]
        if len(fractional):
            raise UsageError(
                f"the bonus's key() gave the float {fractional[0].item():g}, and a key is an integer. "
                "To pay a float for a step as it happens, return it from episodic()."
            )
    return tensor.to(device or "cpu", dtype)
