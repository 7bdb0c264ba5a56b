"""Small tasks whose right answers are known. Use them as `toys:Lock-v0` and so on."""

import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Toy(gymnasium.Env):
    def __init__(self, size, actions=2):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = spaces.Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return self.observe(), {}

    def step(self, action):
        reward, terminated = self.play(action)
        self.t += 1
        return self.observe(), reward, terminated, False, {}

    def begin(self):
        pass

    def observe(self):
        return np.eye(self.observation_space.shape[0], dtype=np.float32)[self.t]


class Lock(Toy):
    """Sparse: only one sequence of 20 choices pays, and a wrong choice returns to the start."""

    CODE = np.random.default_rng(0).integers(2, size=20)

    def __init__(self):
        super().__init__(len(self.CODE) + 1)

    def begin(self):
        self.place = 0

    def play(self, action):
        self.place = self.place + 1 if action == self.CODE[self.place] else 0
        return float(self.place == len(self.CODE)), self.place == len(self.CODE)

    def observe(self):
        return np.eye(len(self.CODE) + 1, dtype=np.float32)[self.place]


class Recall(Toy):
    """A cue is shown once, and pays 1 if it is repeated three steps later. With no memory, the mean is 0.5."""

    def __init__(self):
        super().__init__(3)

    def begin(self):
        self.cue = int(self.np_random.integers(2))

    def play(self, action):
        return float(self.t == 3 and action == self.cue), self.t == 3

    def observe(self):
        return np.array([self.t == 0 and self.cue == 0, self.t == 0 and self.cue == 1, self.t == 3], np.float32)


class Counter(Toy):
    """Shows (steps so far, episode length), pays 2.5 a step, and ends after 2 to 9 steps."""

    def __init__(self):
        super().__init__(2)

    def begin(self):
        self.length = int(self.np_random.integers(2, 10))

    def play(self, action):
        return 2.5, self.t + 1 == self.length

    def observe(self):
        return np.array([self.t, self.length], np.float32)


class Gamble(Toy):
    """First take 0.2 and stop (action 1), or go on. Then take -0.5 (action 1), or toss a coin for 0 or 1.

    With a discount of 0.8, the Q-values are [0.4, 0.2] and then [0.5, -0.5].
    """

    def __init__(self):
        super().__init__(3)

    def play(self, action):
        if self.t == 0:
            return 0.2 * action, action == 1
        return -0.5 if action == 1 else float(self.np_random.integers(2)), True


class Dots(gymnasium.Env):
    """Images that cost nothing: a bright dot, which pays 3 when the action names the half that it is in."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(0, 255, (44, 44), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._move(), {}

    def step(self, action):
        reward = 3.0 * (action == (self.x >= 20))
        return self._move(), reward, bool(self.np_random.random() < 0.1), False, {}

    def render(self):
        return np.dstack([self.image] * 3)

    def _move(self):
        self.x, y = 6 + 8 * self.np_random.integers(4, size=2)
        self.image = np.full((44, 44), 10, np.uint8)
        self.image[y : y + 6, self.x : self.x + 6] = 250
        return self.image


class Broken(Counter):
    """Raises on its third step."""

    def begin(self):
        self.length = 9

    def play(self, action):
        if self.t == 2:
            raise ValueError("the toy broke")
        return super().play(action)


class Poisoned(Counter):
    """Pays NaN once it has been played for 50 steps."""

    played = 0

    def play(self, action):
        self.played += 1
        return (np.nan if self.played > 50 else 1.0), self.t + 1 == self.length


class Aim(gymnasium.Env):
    """Continuous: shows a target between 2 and 6, and pays 0.5 less a tenth of the squared miss."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Box(0, 8, (1, 1), np.float32)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        assert action in self.action_space
        return self.obs, 0.5 - float(action[0, 0] - 4 - 2 * self.obs[0]) ** 2 / 10, True, False, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


class Signpost(gymnasium.Env):
    """An image lights one of its halves, and a vector says whether to name that half or the other, for a reward of 1.

    Either part alone says nothing of the answer, so an agent that ignores one earns 0.5.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Dict(
        flip=spaces.Box(-np.inf, np.inf, (1,)), image=spaces.Box(0, 255, (16, 16), np.uint8)
    )
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half, self.flip = self.np_random.integers(2, size=2)
        image = np.zeros((16, 16), np.uint8)
        image[:, 8 * self.half : 8 * self.half + 8] = 255
        self.obs = {"flip": np.float32([2 * self.flip - 1]), "image": image}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.half ^ self.flip), True, False, {}

    def render(self):
        return np.dstack([self.obs["image"]] * 3)


class Both(Signpost):
    """Pays 1 if one entry of the action names the half and the other the flip. By chance, that is one time in six."""

    action_space = spaces.MultiDiscrete([3, 2], start=[-1, 10])

    def step(self, action):
        assert action in self.action_space
        return self.obs, float(action.tolist() == [self.half, 10 + self.flip]), True, False, {}


class Clock(gymnasium.Env):
    """A green screen, drawn over in place, that brightens by 10 and pays the action + 1 on each of its 10 frames."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(0, 255, (30, 40, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.screen = np.zeros((30, 40, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.screen[..., 1] = 100
        return self.screen, {}

    def step(self, action):
        self.screen[..., 1] += 10
        return self.screen, action + 1, self.screen[0, 0, 1] == 200, False, {}

    def render(self):
        return self.screen


class Shaped(gymnasium.Env):
    """Noise in any spaces."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 0.25, False, False, {}


class Slow(Counter):
    """Says that it has been reached, and then takes a minute over its 40th step."""

    played = 0

    def play(self, action):
        self.played += 1
        if self.played == 40 and not Path("reached").exists():
            Path("reached").touch()
            time.sleep(60)
        return super().play(action)


for toy in (Lock, Recall, Counter, Gamble, Dots, Broken, Poisoned, Aim, Signpost, Both, Clock, Slow):
    gymnasium.register(f"{toy.__name__}-v0", toy, disable_env_checker=True)
