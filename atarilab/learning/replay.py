"""Experience replay with n-step returns and priorities (Schaul et al., 2016).

Each environment writes its own ring of slots. A slot holds the newest frame of one observation and what happened
next. Stacks and n-step returns are put together when sampled. A time limit's true last frame takes a slot of its own.

A slot can be sampled if its weight in the tree is above 0: from when its n-step window is complete until the oldest
frame of its stack is overwritten. The bookkeeping is on the host; the frames can be on any device.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from atarilab.learning import transfer
from atarilab.learning.frames import Frames
from atarilab.learning.sum_tree import SumTree
from atarilab.storage import store

_GOES_ON, _TERMINAL, _TIME_LIMIT = range(3)
_COLUMNS: dict[str, Any] = {"actions": np.int32, "rewards": np.float32, "endings": np.uint8, "ages": np.int32}
_COLUMNS |= {"keys": np.int64, "outcomes": np.float32, "episodic": np.float32}
_TREE_BYTES = 9  # a float64 leaf, and its share of the padding and the upper levels
_LEAST_PRIORITY = 1e-6


class Batch(NamedTuple):
    """B transitions of m <= n steps each."""

    obs: Tensor
    actions: Tensor
    returns: Tensor
    """The discounted sum of the m rewards."""
    discounts: Tensor
    """gamma ** m, or 0 after a true terminal."""
    next_obs: Tensor
    weights: Tensor
    """Importance weights, the largest of which is 1."""
    outcomes: Tensor | None = None
    """The discounted sum of the rewards to the episode's end, or 0 until it has ended."""
    optimism: Tensor | None = None
    """[B, A] What to add to the next observation's Q-values."""

    def for_members(self, count: int) -> "Batch":
        """With all but the observations and weights repeated, to match the rows of `count` bootstrapped heads."""
        names = ("actions", "returns", "discounts", "outcomes", "optimism") if count > 1 else ()
        return self._replace(
            **{n: torch.cat([getattr(self, n)] * count) for n in names if getattr(self, n) is not None}
        )


class Window(NamedTuple):
    """The m <= n steps of B transitions."""

    slots: np.ndarray
    """[B, n] Past m, the first is repeated."""
    powers: np.ndarray
    """[B, n] gamma ** k, and 0 past m."""
    discounts: np.ndarray
    next_slots: np.ndarray


class Replay:
    """Keeps about the last `capacity` steps. Items are sampled in proportion to priority ** alpha; 0 is uniform.

    With `keep_last`, a terminal's last frame is kept as a time limit's is. With `outcomes`, batches have them.
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        frame_shape: Sequence[int],
        stack: int,
        n_step: int,
        gamma: float,
        alpha: float,
        frames_device: torch.device,
        keep_last: bool = False,
        outcomes: bool = False,
    ) -> None:
        assert capacity >= self.smallest(num_envs, stack, n_step)
        self._length = capacity // num_envs
        self._stack = stack
        self._alpha = alpha
        self._channels = frame_shape[0]
        self._window = np.arange(n_step)
        self._gamma = gamma
        self._keep_last = keep_last
        self._with_outcomes = outcomes
        self._powers = gamma ** np.arange(n_step + 1)
        size = self._length * num_envs
        self._frames = Frames(size, frame_shape, frames_device)
        self._tree = SumTree(size)
        self._columns: dict[str, np.ndarray] = {name: np.zeros(size, dtype) for name, dtype in _COLUMNS.items()}
        self._written = np.zeros(num_envs, np.int64)
        self._firsts = np.arange(num_envs) * self._length
        self._top_weight = 1.0
        self._unread: tuple[np.ndarray, Tensor] | None = None

    @staticmethod
    def smallest(num_envs: int, stack: int, n_step: int) -> int:
        """The least capacity at which every ring always holds something to sample."""
        return num_envs * 2 * (stack + n_step + 1)

    @staticmethod
    def bytes_per_step(frame_shape: Sequence[int]) -> int:
        """Memory for each unit of capacity."""
        return Frames.bytes_each(frame_shape) + _TREE_BYTES + sum(np.dtype(t).itemsize for t in _COLUMNS.values())

    def __len__(self) -> int:
        """Slots in use."""
        return int(np.minimum(self._written, self._length).sum())

    def start(self, obs: np.ndarray, keys: np.ndarray | None = None) -> None:
        """Stores the first observations [B, ...], and a bonus's keys for them."""
        self._push(np.ones(len(obs), bool), obs, np.zeros(len(obs), int), keys)

    def add(
        self,
        actions: np.ndarray,
        rewards: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        obs: np.ndarray,
        final_obs: np.ndarray,
        keys: np.ndarray | None = None,
        final_keys: np.ndarray | None = None,
    ) -> np.ndarray:
        """Stores one step of every environment, given as in the vector env's `Steps`, and returns their slots."""
        if not np.isfinite(rewards).all():
            raise FloatingPointError("the environment gave a reward that is not finite")
        self._read_priorities()
        slots = self.newest()
        ended = terminated | truncated
        self._columns["actions"][slots] = actions
        self._columns["rewards"][slots] = rewards
        self._columns["endings"][slots] = np.where(terminated, _TERMINAL, truncated * _TIME_LIMIT)
        ages = self._columns["ages"][slots]
        back = self._window
        completed = (back <= ages[:, None]) & (ended[:, None] | (back == back[-1]))
        self._tree.set(self._shift(slots[:, None], -back)[completed], self._top_weight)
        for slot in slots[ended] if self._with_outcomes else ():
            self._fill_outcomes(slot)
        cut = ended if self._keep_last else truncated & ~terminated
        if cut.any():
            self._push(cut, final_obs, ages + 1, final_keys)
        self._push(np.ones_like(ended), obs, np.where(ended, 0, ages + 1), keys)
        return slots

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        """The slots of one batch. With priorities, one comes from each of `count` equal slices of the total."""
        self._read_priorities()
        shares = random.random(count)
        return self._tree.find((np.arange(count) + shares) / count if self._alpha else shares)

    def window(self, slots: np.ndarray) -> Window:
        """The steps of the transitions that start at `slots`."""
        window = self._shift(slots[:, None], self._window)  # [B, n]
        endings = self._columns["endings"][window]
        ends = endings != _GOES_ON
        lengths = np.where(ends.any(1), ends.argmax(1) + 1, len(self._window))
        terminal = endings[np.arange(len(slots)), lengths - 1] == _TERMINAL
        inside = self._window < lengths[:, None]
        next_slots = self._shift(slots, lengths - terminal)  # nothing follows a terminal
        steps = np.where(inside, window, slots[:, None])
        return Window(steps, self._powers[:-1] * inside, self._powers[lengths] * ~terminal, next_slots)

    def batch(self, slots: np.ndarray, beta: float, device: torch.device) -> Batch:
        """The transitions that start at `slots`, with importance weights to the power `beta`."""
        window = self.window(slots)
        weights = self._tree.weights[slots]
        returns = (self._columns["rewards"][window.slots] * window.powers).sum(1)
        metrics = returns, window.discounts, (weights.min() / weights) ** beta, self._columns["outcomes"][slots]
        obs, next_obs = transfer.upload(self.obs(np.concatenate([slots, window.next_slots])), device).chunk(2)
        actions, on_device = (transfer.upload(x, device) for x in (self.actions(slots), np.array(metrics, np.float32)))
        outcomes = on_device[3] if self._with_outcomes else None
        return Batch(obs, actions, on_device[0], on_device[1], next_obs, on_device[2], outcomes)

    def newest(self) -> np.ndarray:
        """The slots of the current observations."""
        return self._firsts + (self._written - 1) % self._length

    def following(self, slots: np.ndarray) -> np.ndarray:
        """The slots of the observations that these steps led to. For terminals, this needs `keep_last`."""
        return self._shift(slots, 1)

    def frames(self, slots: np.ndarray) -> Tensor:
        """[B, ...] Each observation's newest frame."""
        return self._frames.get(slots)

    def obs(self, slots: np.ndarray) -> Tensor:
        """[B, ...] Each observation's whole stack. Frames from before its episode are blank."""
        back = np.arange(self._stack)[::-1]
        stacked = self._shift(slots[:, None], -back)
        stacked[back > self._columns["ages"][slots, None]] = self._frames.blank
        return self._frames.stacks(stacked)

    def starts(self, slots: np.ndarray) -> np.ndarray:
        """[B] Whether each observation opens its episode."""
        return self._columns["ages"][slots] == 0

    def episodic(self, slots: np.ndarray) -> np.ndarray:
        """[B] What `set_episodic` stored."""
        return self._columns["episodic"][slots]

    def set_episodic(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Stores a bonus's float [B] with each of the steps just added."""
        self._columns["episodic"][slots] = values

    def keys(self, slots: np.ndarray) -> np.ndarray:
        """[B]"""
        return self._columns["keys"][slots]

    def actions(self, slots: np.ndarray) -> np.ndarray:
        """[B]"""
        return self._columns["actions"][slots].astype(np.int64)

    def rewards(self, slots: np.ndarray) -> np.ndarray:
        """[B]"""
        return self._columns["rewards"][slots]

    def endings(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each step was terminal, and whether it met a time limit."""
        return self._columns["endings"][slots] == _TERMINAL, self._columns["endings"][slots] == _TIME_LIMIT

    def prioritise(self, slots: np.ndarray, priorities: Tensor) -> None:
        """Sets the priorities of the batch sampled last. They are read when next needed, so a GPU is not waited for."""
        self._read_priorities()
        if self._alpha:
            self._unread = slots, priorities

    def use_store(self, pieces: store.Store | store.MemoryStore) -> None:
        """Where `state_dict` puts the frames, and `load_state_dict` finds them."""
        self._frames.store = pieces

    def stored_names(self) -> list[str]:
        """What the last state dict needs from the store."""
        return sorted(set(self._frames.saved.values()))

    def state_dict(self) -> dict[str, Any]:
        self._read_priorities()
        used = zip(self._firsts.tolist(), np.minimum(self._written, self._length).tolist(), strict=True)
        spans = [range(first, first + count) for first, count in used]
        columns = {**self._columns, "weights": self._tree.weights}
        return {
            "frames": self._frames.pack(spans),
            "columns": {name: torch.from_numpy(values[self._used()]) for name, values in columns.items()},
            "written": self._written.tolist(),
            "top_weight": self._top_weight,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._written[:] = state["written"]
        self._top_weight = state["top_weight"]
        self._unread = None
        self._frames.unpack(state["frames"])
        used = self._used()
        weights = np.zeros(len(self._tree.weights))
        saved = {"episodic": torch.zeros(()), **state["columns"]}  # older checkpoints lack that column
        for name, values in {**self._columns, "weights": weights}.items():
            values[used] = saved[name].numpy()
        self._tree.set(np.arange(len(weights)), weights)

    def _used(self) -> np.ndarray:
        return (np.arange(self._length) < self._written[:, None]).reshape(-1)

    def _shift(self, slots: np.ndarray, offsets: np.ndarray | int) -> np.ndarray:
        """The slots `offsets` steps later in the same rings."""
        place = slots % self._length
        return slots - place + (place + offsets) % self._length

    def _fill_outcomes(self, last: np.ndarray) -> None:
        backwards = self._shift(last, -np.arange(min(self._columns["ages"][last] + 1, self._length)))
        rewards = self._columns["rewards"][backwards].tolist()
        self._columns["outcomes"][backwards] = list(itertools.accumulate(rewards, lambda g, r: r + self._gamma * g))

    def _push(self, envs: np.ndarray, obs: np.ndarray, ages: np.ndarray, keys: np.ndarray | None) -> None:
        """Gives the environments in the mask `envs` their next slot. An age counts steps since the episode began."""
        slots = (self._firsts + self._written % self._length)[envs]
        self._written += envs
        self._frames.put(slots, obs[envs, -self._channels :])
        self._columns["ages"][slots] = ages[envs]
        self._columns["outcomes"][slots] = 0
        self._columns["keys"][slots] = 0 if keys is None else keys[envs]
        if self._written.max() + self._stack > self._length:
            self._tree.set(self._shift(slots[:, None], np.arange(self._stack)).reshape(-1), 0.0)

    def _read_priorities(self) -> None:
        if self._unread is None:
            return
        slots, on_device = self._unread
        self._unread = None
        priorities = on_device.cpu().numpy().astype(np.float64)
        if not np.isfinite(priorities).all():
            raise FloatingPointError("a priority is not finite")
        weights = np.maximum(priorities, _LEAST_PRIORITY) ** self._alpha
        self._tree.set(slots, weights)
        self._top_weight = max(self._top_weight, float(weights.max()))
