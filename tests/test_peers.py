"""Whole updates against Stable-Baselines3's, which is given our weights and our batch of real Pong frames."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import envs
import train_a3c
import train_dqn
import train_rnd
from atarilab.environments.vector import VectorEnv, env_seeds
from atarilab.learning import hogwild, returns
from support import CPU

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")

from stable_baselines3.common import logger, torch_layers, type_aliases, vec_env  # noqa: E402
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike  # noqa: E402

pytestmark = pytest.mark.slow
PONG = {"env": "pong", "encoder": "nature", "frame_size": 44, "noop_max": 0}
SHAPE = (4, 44, 44)
MAPS = (64, 2, 2)


class Blank(gymnasium.Env):
    """The peer reads only its spaces."""

    observation_space = gymnasium.spaces.Box(0, 255, SHAPE, np.uint8)
    action_space = gymnasium.spaces.Discrete(6)


def make_peer(kind, num_envs, features, policy=None, **settings):
    policy = {"features_extractor_kwargs": {"features_dim": features}, "net_arch": [], **(policy or {})}
    blanks = vec_env.DummyVecEnv([Blank] * num_envs)
    peer = kind("CnnPolicy", blanks, policy_kwargs=policy, device="cpu", **settings)
    peer.set_logger(logger.Logger(None, []))
    return peer


def paired(ours, theirs, heads):
    """(our weight, theirs, what lays ours out as theirs). We flatten feature maps channels-last, and they do not."""
    layers = [layer for layer in ours.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    (cnn,) = {module for module in theirs.modules() if isinstance(module, torch_layers.NatureCNN)}
    their_layers = [*cnn.cnn[0:6:2], cnn.linear[0], *heads]
    pairs = []
    for index, (layer, their_layer) in enumerate(zip(layers, their_layers, strict=True)):
        by_channel = index == 3
        pairs.append((layer.weight, their_layer.weight, channels_first if by_channel else torch.clone))
        pairs.append((layer.bias, their_layer.bias, torch.clone))
    return pairs


def channels_first(weight):
    return weight.unflatten(1, (*MAPS[1:], MAPS[0])).permute(0, 3, 1, 2).flatten(1)


@torch.no_grad()
def hand_over(pairs):
    for ours, theirs, laid_out in pairs:
        theirs.copy_(laid_out(ours))
    return [theirs.clone() for _, theirs, _ in pairs]


def assert_same_step(pairs, before, gradient_scale=1):
    for (ours, theirs, laid_out), start in zip(pairs, before, strict=True):
        assert (laid_out(ours.grad) / gradient_scale - theirs.grad).norm() <= 1e-3 * theirs.grad.norm()
        moved = (theirs - start).norm()
        assert moved > 0
        assert (laid_out(ours) - theirs).norm() <= 1e-2 * moved


def fill(peer, obs, actions, rewards, starts):
    """The peer's own values, log-probabilities and advantages for our T steps. obs and starts have T + 1."""
    with torch.no_grad():
        for t, taken in enumerate(actions):
            values, log_probs, _ = peer.policy.evaluate_actions(obs[t], taken)
            peer.rollout_buffer.add(
                obs[t].numpy(), taken.numpy(), rewards[t].numpy(), starts[t].numpy(), values, log_probs
            )
        last_values = peer.policy.predict_values(obs[-1])
    peer.rollout_buffer.compute_returns_and_advantage(last_values, starts[-1].numpy())
    return torch.tensor(peer.rollout_buffer.advantages)


def test_ppo():
    sizes = {"num_envs": 2, "rollout_steps": 80, "epochs": 3, "minibatches": 1, "max_episode_steps": 70}
    learning = {"lr": 1e-2, "adam_eps": 1e-3, "max_grad_norm": 0.05, "entropy_weight": 0.01, "clip_range": 0.01}
    plain = {"bonus": "none", "heads": "linear", "ext_weight": 1, "gamma_ext": 0.9, "time_limit": "terminal"}
    config = train_rnd.Config(**PONG, **sizes, **learning, **plain)
    with VectorEnv(envs.factory("pong", config), 2, 1) as vector_env:
        agent = train_rnd.Agent(config, vector_env.spaces, CPU)
        train_rnd.Actor(agent, vector_env).collect()
    rollout = agent.rollout
    assert rollout.rewards.any()
    assert rollout.starts[1:].any()
    settings = {"n_steps": 80, "batch_size": 160, "n_epochs": 3, "learning_rate": 1e-2, "max_grad_norm": 0.05}
    settings |= {"ent_coef": 0.01, "clip_range": 0.01, "gamma": 0.9, "normalize_advantage": False}
    peer = make_peer(sb3.PPO, 2, 256, {"optimizer_kwargs": {"eps": 1e-3}}, **settings)
    pairs = paired(agent.policy, peer.policy, [peer.policy.action_net, peer.policy.value_net])
    before = hand_over(pairs)
    advantages = fill(peer, rollout.obs.all, rollout.actions, rollout.rewards, rollout.starts)
    peer.train()

    targets = train_rnd.estimate(agent)
    metrics = train_rnd.update(agent, targets, 0)
    torch.testing.assert_close(targets.advantages, advantages, atol=1e-5, rtol=1e-4)
    assert metrics["policy/clip_fraction"] > 0
    assert metrics["optimiser/grad_norm"] > 0.05
    theirs = {"loss/policy": "policy_gradient_loss", "loss/value_ext": "value_loss"}
    for name, their_name in theirs.items():
        assert float(metrics[name]) == pytest.approx(peer.logger.name_to_value[f"train/{their_name}"], rel=1e-3)
    assert float(metrics["policy/entropy"]) == pytest.approx(-peer.logger.name_to_value["train/entropy_loss"])
    assert_same_step(pairs, before)


def test_a3c_against_a2c():
    """Our loss is summed over a segment's 70 steps, and theirs averaged. So epsilon is scaled by 70 squared."""
    config = train_a3c.Config(**PONG, envs_per_worker=2, t_max=70, gae_lambda=0.9, max_grad_norm=0, lr_decay=False)
    with VectorEnv(envs.factory("pong", config), 2, 1) as vector_env:
        vector_env.reset(env_seeds(0, 2))
        shared = hogwild.SharedModel(*train_a3c.build(config, vector_env.spaces))
        worker = train_a3c.Worker(config, shared, vector_env, CPU)
        segment = worker.play()
    assert segment.rewards.any()
    optimiser = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 0.1 / 70**2, "alpha": 0.99}}
    settings = {"n_steps": 70, "gae_lambda": 0.9, "ent_coef": 0.01, "vf_coef": 0.25, "max_grad_norm": 1e9}
    peer = make_peer(sb3.A2C, 2, 256, optimiser, **settings)
    pairs = paired(worker.shared, peer.policy, [peer.policy.action_net, peer.policy.value_net])
    before = hand_over(pairs)
    saved = worker.optimiser.state_dict()
    for state in saved["state"].values():
        state["variance"].fill_(70**2)  # theirs starts at 1, and the paper's at 0
    worker.optimiser.load_state_dict(saved)
    advantages = fill(peer, segment.obs, segment.actions, segment.rewards, segment.starts)
    peer.train()

    values = worker.local(segment.obs, segment.first_state, segment.starts).values[..., 0].detach()
    ours = returns.advantages(segment.rewards, config.gamma * ~segment.starts[1:], values, config.gae_lambda)
    torch.testing.assert_close(ours, advantages, atol=1e-5, rtol=1e-4)
    metrics = worker.update(segment, 0)
    assert metrics["loss/policy"] == pytest.approx(peer.logger.name_to_value["train/policy_loss"], rel=1e-3)
    assert metrics["loss/value_ext"] == pytest.approx(peer.logger.name_to_value["train/value_loss"], rel=1e-3)
    assert_same_step(pairs, before, gradient_scale=70)


@pytest.mark.parametrize("head", ["q", "qr"])
def test_dqn_and_qr_dqn(head):
    plain = {"double": False, "dueling": False, "noisy": False, "prioritised": False, "n_step": 1, "head": head}
    sizes = {"hidden": 32, "quantiles": 5, "replay_size": 500, "learning_starts": 400, "max_grad_norm": 0.01}
    config = train_dqn.Config(**PONG, **plain, **sizes, lr=1e-3)
    with VectorEnv(envs.factory("pong", config), 1, 1) as vector_env:
        agent = train_dqn.Agent(config, SHAPE, 6, CPU)
        learner = train_dqn.Learner(agent, vector_env, train_dqn.make_replay(config, SHAPE, CPU)[0])
        for step in range(150):
            learner.store(learner.act(step))
    batch = learner.replay.batch(learner.replay.sample(200, learner.random), 1.0, CPU)
    assert batch.returns.any()
    batch.discounts[::7] = 0  # Pong has no terminal so early
    for weight in agent.target.parameters():
        weight.mul_(1.5)

    policy = {"optimizer_class": torch.optim.Adam, "optimizer_kwargs": {"eps": config.optimiser_eps}}
    policy |= {"n_quantiles": 5} if head == "qr" else {}
    kind = sb3.DQN if head == "q" else contrib.QRDQN
    peer = make_peer(kind, 1, 32, policy, learning_rate=1e-3, max_grad_norm=0.01, buffer_size=1)
    name = "q_net" if head == "q" else "quantile_net"

    def pairs_with(ours, theirs):
        pairs = paired(ours, theirs, [getattr(theirs, name)[0]])
        size = agent.online.head.size  # our outputs are by action and then by quantile, and theirs the other way

        def by_quantile(weight):
            return weight.unflatten(0, (6, size)).transpose(0, 1).flatten(0, 1)

        return pairs[:-2] + [(weight, their_weight, by_quantile) for weight, their_weight, _ in pairs[-2:]]

    hand_over(pairs_with(agent.target, getattr(peer, f"{name}_target")))
    pairs = pairs_with(agent.online, getattr(peer, name))
    before = hand_over(pairs)
    samples = type_aliases.ReplayBufferSamples(
        observations=batch.obs,
        actions=batch.actions[:, None],
        next_observations=batch.next_obs,
        dones=(batch.discounts == 0).float()[:, None],
        rewards=batch.returns[:, None],
    )
    peer.replay_buffer.sample = lambda *_, **__: samples
    peer.train(gradient_steps=1, batch_size=200)

    metrics = agent.update(*batch)
    assert float(metrics["loss/total"]) == pytest.approx(peer.logger.name_to_value["train/loss"], rel=1e-4)
    assert metrics["optimiser/grad_norm"] > 0.01
    assert_same_step(pairs, before)
