import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atarilab.learning.frames import Frames
from atarilab.learning.replay import Replay
from atarilab.learning.rollout import Observations
from atarilab.learning.sum_tree import SumTree
from atarilab.storage.store import MemoryStore
from support import CPU, same

GAMMA = 0.9


class World:
    """Feeds a replay random episodes, and keeps the naive list: every step with both of its full stacks."""

    def __init__(self, seed, num_envs=2, stack=3, n_step=3, slack=10, shape=(1, 2, 2), alpha=0.5):
        self.random, self.stack, self.n_step, self.shape = np.random.default_rng(seed), stack, n_step, shape
        self.capacity = Replay.smallest(num_envs, stack, n_step) + slack
        self.arguments, self.store = (self.capacity, num_envs, shape, stack, n_step, GAMMA, alpha, CPU), MemoryStore()
        self.replay, self.steps, self.count = self.new_replay(), [[] for _ in range(num_envs)], 0
        self.obs = np.stack([self.grown(None) for _ in range(num_envs)])
        self.replay.start(self.obs)

    def new_replay(self):
        replay = Replay(*self.arguments)
        replay.use_store(self.store)
        return replay

    def grown(self, obs):
        frame = self.random.integers(1, 256, self.shape).astype(np.uint8 if len(self.shape) == 3 else np.float32)
        older = np.concatenate([0 * frame] * self.stack) if obs is None else obs
        return np.concatenate([older[len(frame) :], frame])

    def play(self, count):
        for _ in range(count):
            size = len(self.obs)
            actions = self.count + np.arange(size)  # unique, so that an action names its step
            rewards, ending = self.random.normal(size=size), self.random.choice(3, size, p=[0.76, 0.12, 0.12])
            final = np.stack([self.grown(obs) for obs in self.obs])
            for env, steps in enumerate(self.steps):
                steps.append((self.obs[env], actions[env], rewards[env], ending[env], final[env]))
            self.obs = np.stack([self.grown(None) if ending[env] else final[env] for env in range(size)])
            self.replay.add(actions, rewards, ending == 1, ending == 2, self.obs, final)
            self.count += size

    def transitions(self):
        """action -> (slots written since, obs, return, discount, next obs), for every complete window."""
        found = {}
        for steps in self.steps:
            for t, (obs, action, *_) in enumerate(steps):
                total = 0.0
                for m, (_, _, reward, ending, final) in enumerate(steps[t : t + self.n_step]):
                    total += GAMMA**m * reward
                    if ending or m + 1 == self.n_step:
                        age = sum(1 + (later[3] == 2) for later in steps[t:])
                        found[action] = (age, obs, total, 0 if ending == 1 else GAMMA ** (m + 1), final)
                        break
        return found

    def everything(self):
        slots = np.unique(self.replay.sample(20 * self.capacity, np.random.default_rng(0)))
        return slots, self.replay.batch(slots, 1.0, CPU)


shapes = st.sampled_from([(1, 2, 2), (3, 2, 2), (2,)])


@pytest.mark.slow
@given(st.integers(0, 2**31), st.integers(1, 3), st.integers(1, 4), st.integers(1, 5), st.integers(0, 9), shapes)
def test_the_replay_holds_exactly_the_newest_transitions_of_a_naive_list(seed, num_envs, stack, n_step, slack, shape):
    world = World(seed, num_envs, stack, n_step, slack, shape)
    for count in (n_step, 1, 7, 40, 3):
        world.play(count)
        expected, batch = world.transitions(), world.everything()[1]
        ring = world.capacity // num_envs
        assert set(batch.actions.tolist()) == {action for action, (age, *_) in expected.items() if age + stack <= ring}
        for row, action in enumerate(batch.actions.tolist()):
            _, obs, total, discount, next_obs = expected[action]
            assert np.array_equal(batch.obs[row], obs)
            assert (float(batch.returns[row]), float(batch.discounts[row])) == pytest.approx(
                (total, discount), abs=1e-5
            )
            assert discount == 0 or np.array_equal(batch.next_obs[row], next_obs)


def test_frequencies_and_weights_follow_the_priorities_and_new_steps_get_the_highest():
    world = World(0, slack=100)
    world.play(8)
    slots = world.everything()[0]
    priorities = torch.arange(1.0, len(slots) + 1) ** 2
    world.replay.prioritise(slots, priorities)
    chances = np.arange(1, len(slots) + 1) / np.arange(1, len(slots) + 1).sum()  # alpha is 0.5
    drawn = np.concatenate([world.replay.sample(32, world.random) for _ in range(500)])
    np.testing.assert_allclose(np.bincount(drawn)[slots] / len(drawn), chances, atol=0.004)
    weights = (len(slots) * chances[2:]) ** -0.4
    np.testing.assert_allclose(world.replay.batch(slots[2:], 0.4, CPU).weights, weights / weights.max(), rtol=1e-6)
    world.play(4)
    everything, batch = world.everything()
    np.testing.assert_allclose(batch.weights[~np.isin(everything, slots)], 1 / len(slots), rtol=1e-6)


def test_a_uniform_replay_ignores_priorities():
    world = World(0, alpha=0)
    world.play(30)
    slots = world.everything()[0]
    world.replay.prioritise(slots, torch.rand(len(slots)))
    assert (world.everything()[1].weights == 1).all()


def test_a_zero_priority_stays_drawable_and_a_nan_is_stopped():
    world = World(0)
    world.play(8)
    slots = world.everything()[0]
    world.replay.prioritise(slots, torch.zeros(len(slots)))
    assert np.array_equal(world.everything()[0], slots)
    world.replay.prioritise(slots, torch.full((len(slots),), torch.nan))
    with pytest.raises(FloatingPointError, match="priority"):
        world.replay.state_dict()


@pytest.mark.parametrize("steps", [5, 50])
def test_a_restored_replay_goes_on_like_the_original(steps):
    original, restored = World(1), World(1)
    for world in (original, restored):
        world.play(steps)
        slots = world.replay.sample(4, world.random)
        world.replay.prioritise(slots, torch.tensor([9.0, 0.1, 3, 2]))
    torch.save(restored.replay.state_dict(), file := io.BytesIO())
    restored.replay = restored.new_replay()
    restored.replay.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for world in (original, restored):
        world.play(3)
    assert same(tuple(original.everything()[1]), tuple(restored.everything()[1]))


def test_an_atari_step_takes_one_frame_and_little_more():
    assert 84 * 84 < Replay.bytes_per_step((1, 84, 84)) < 7100


@given(st.lists(st.sampled_from([0, 0, 0, 1e-12, 0.1, 1, 1e9]), min_size=1, max_size=130).filter(any))
def test_the_tree_never_finds_an_empty_slot(weights):
    tree, weights = SumTree(len(weights)), np.array(weights, float)
    tree.set(np.arange(len(weights)), 1e15)  # sums that were adjusted, not rebuilt, would keep a trace of these
    tree.set(np.arange(len(weights)), weights)
    edges = weights.cumsum() / weights.sum()
    assert tree.total == pytest.approx(weights.sum(), rel=1e-12)
    assert weights[tree.find(np.concatenate([[0, 1], edges, np.nextafter(edges, 0)]))].all()
    shares = np.random.default_rng(0).random(50)
    assert np.array_equal(tree.find(shares), np.searchsorted(edges, shares, side="right"))


@pytest.mark.parametrize("stack", [2, 4, 128, 129, 256])
def test_a_stack_of_any_depth_keeps_its_frames_in_order(stack):
    stored = np.random.default_rng(0).integers(256, size=(300, 1, 3, 5), dtype=np.uint8)
    frames = Frames(300, (1, 3, 5), CPU)
    frames.put(np.arange(300), stored)
    slots = np.add.outer([0, 40], np.arange(stack))
    assert np.array_equal(frames.stacks(slots), stored[slots, 0])


@pytest.mark.parametrize("shape", [(1, 3, 5), (4, 3, 5), (12, 1, 1), (200, 3, 5), (7,)])
@pytest.mark.parametrize("num_envs", [1, 3])
def test_observations_of_any_shape_are_stored_as_they_came(shape, num_envs):
    given_obs = np.random.default_rng(0).integers(256, size=(2, num_envs, *shape), dtype=np.uint8)
    observations = Observations(2, num_envs, shape, CPU)
    for step, obs in enumerate(given_obs):
        observations.put(step, obs)
    assert np.array_equal(observations.all, given_obs)
