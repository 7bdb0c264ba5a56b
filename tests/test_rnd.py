"""One iteration of train_rnd.py, phase by phase."""

import contextlib
import copy

import numpy as np
import pytest
import torch

import envs
import train_rnd
from atarilab.environments.vector import VectorEnv
from atarilab.learning import minibatches
from support import CPU, StrictDevice, compiling_whole, needs_cuda, same

TINY = {
    "env": "toys:Counter-v0",
    "num_envs": 4,
    "rollout_steps": 12,
    "max_episode_steps": 6,
    "warmup_steps": 5,
    "epochs": 1,
    "minibatches": 1,
    "encoder": "small",
    "bonus_encoder": "small",
    "bonus_features": 16,
    "heads": "linear",
    "clip_rewards": "on",
}


@contextlib.contextmanager
def acting(device=CPU, overlap=False, **settings):
    torch.manual_seed(0)
    config = train_rnd.Config(**TINY | settings)
    with VectorEnv(envs.factory(config.env, config), config.num_envs, 1, overlap) as vector_env:
        actor = train_rnd.Actor(train_rnd.Agent(config, vector_env.spaces, device), vector_env)
        while actor.warmup_left:
            actor.warm_up()
        yield actor


def collected(**settings):
    with acting(**settings) as actor:
        actor.collect()
        actor.collect()
        return actor.agent


def gradients(agent):
    train_rnd.update(agent, train_rnd.estimate(agent), 0)
    return torch.cat([weight.grad.flatten() for weight in agent.parameters]).cpu()


@pytest.mark.parametrize("time_limit", ["bootstrap", "terminal"])
@torch.no_grad()
def test_targets_equal_a_naive_float64_calculation(time_limit):
    agent = collected(time_limit=time_limit, gamma_ext=0.9, gamma_int=0.6, gae_lambda=0.8)
    rnd, policy, rollout = copy.deepcopy(agent.bonus).double(), agent.policy, agent.rollout
    targets = train_rnd.estimate(agent)

    def value(obs):
        return policy(obs[None, None], torch.zeros(1, 0), torch.zeros(1, 1, dtype=torch.bool)).values[0, 0].tolist()

    obs = rollout.obs.all
    led_to = obs[:-1] + torch.tensor([1, 0])  # the counter's true next observation, before any reset
    whitened = ((led_to - rnd.obs_normaliser.mean) / rnd.obs_normaliser.var.sqrt()).clamp(-5, 5)
    raw = (rnd.predictor(whitened) - rnd.target(whitened)).square().mean(-1).numpy()
    sums = [sum(0.6 ** (t - k) * raw[k] for k in range(t + 1)) for t in range(12)]
    bonus = raw / np.std(sums)
    endings = set()
    for env in range(4):
        ext = intrinsic = 0.0
        for t in reversed(range(12)):
            died, capped = led_to[t, env, 0] == led_to[t, env, 1], led_to[t, env, 0] == 6
            endings.add((bool(died), bool(capped)))
            now, then = value(obs[t, env]), value(obs[t + 1, env])
            future = 0 if died or (capped and time_limit == "terminal") else value(led_to[t, env])[0]
            ext = 1 + 0.9 * future - now[0] + (0 if died or capped else 0.9 * 0.8 * ext)  # 2.5 is clipped to 1
            intrinsic = bonus[t, env] + 0.6 * then[1] - now[1] + 0.6 * 0.8 * intrinsic  # runs on past any ending
            assert float(targets.advantages[t, env]) == pytest.approx(float(2 * ext + intrinsic), rel=1e-3)
            assert targets.returns[t, env].tolist() == pytest.approx([ext + now[0], intrinsic + now[1]], rel=1e-3)
    assert endings >= {(True, False), (False, True)}
    assert agent.bonus.obs_normaliser.count == pytest.approx(4 * 5 + 4 * 12, abs=1e-3)


@pytest.mark.parametrize("policy", ["cnn", "gru"])
def test_the_chunked_gradient_equals_that_of_the_papers_loss_on_the_whole_batch(policy, monkeypatch):
    monkeypatch.setattr(minibatches, "chunk_size", lambda *_: 20)
    agent = collected(env="toys:Dots-v0", policy=policy, predictor_share=0.5, entropy_weight=0.3)
    rollout, targets = agent.rollout, train_rnd.estimate(agent)
    rollout.log_probs += 0.2 * torch.randn(12, 4)  # so that some ratios are clipped
    net, rnd = copy.deepcopy(agent.policy), copy.deepcopy(agent.bonus)
    torch.manual_seed(1)
    train_rnd.update(agent, targets, 0)

    net.encoder.share_patches = rnd.predictor.encoder.share_patches = False
    output = net(rollout.obs.all[:-1], rollout.first_state, rollout.starts[:-1])
    actions = torch.distributions.Categorical(logits=output.distribution.log_probs.double())
    ratio, advantages = (actions.log_prob(rollout.actions) - rollout.log_probs).exp(), targets.advantages
    loss = -torch.min(ratio * advantages, ratio.clamp(0.9, 1.1) * advantages).mean() - 0.3 * actions.entropy().mean()
    loss += sum(0.5 * (output.values[..., k] - targets.returns[..., k]).square().mean() for k in range(2))
    torch.manual_seed(1)
    mask = torch.rand(48) < 0.5
    frames = rollout.next_frames.all.transpose(0, 1).flatten(0, 1)
    errors = (rnd.predictor(frames, rnd.obs_normaliser) - rnd.target(frames, rnd.obs_normaliser)).square().mean(1)
    loss += (errors * mask).sum() / mask.sum()
    expected = torch.autograd.grad(loss, [*net.parameters(), *rnd.predictor.parameters()])
    for weight, gradient in zip(agent.parameters, expected, strict=True):
        assert (weight.grad - gradient).norm() <= 1e-4 * gradient.norm()


@pytest.mark.parametrize("settings", [{"policy": "gru"}, {"whiten_obs": True, "shuffle": True}])
def test_the_update_starts_from_the_very_policy_that_acted(settings):
    with acting(env="toys:Dots-v0", **settings) as actor:
        torch.nn.init.normal_(actor.agent.policy.actor[-1].weight)
        for _ in range(2):
            actor.collect()
            metrics = train_rnd.update(actor.agent, train_rnd.estimate(actor.agent), 0)
            assert metrics["policy/kl"] < 1e-7


def test_the_bonus_reaches_the_policys_gradient_with_no_game_reward():
    def policy_gradient(scale):
        agent = collected(env="toys:Lock-v0", value_weight=0, entropy_weight=0)
        assert not agent.rollout.rewards.any()
        agent.bonus.target.rest[0].weight[:8] *= scale
        gradients(agent)
        return agent.policy.actor[-1].weight.grad

    assert torch.equal(policy_gradient(1), policy_gradient(1))
    assert (policy_gradient(-3) - policy_gradient(1)).norm() > 0.05 * policy_gradient(1).norm()


def test_the_predictor_learns_and_the_target_never_changes():
    agent = collected(epochs=30, lr=1e-2)
    target, targets = copy.deepcopy(agent.bonus.target.state_dict()), train_rnd.estimate(agent)
    before = agent.explorer.rewards().mean()
    train_rnd.update(agent, targets, 0)
    assert agent.explorer.rewards().mean() < before / 2
    assert same(agent.bonus.target.state_dict(), target)


def test_plain_ppo_builds_and_stores_nothing_for_a_bonus():
    with acting(bonus="none", warmup_steps=10**9) as actor:
        assert actor.agent.parts.keys() == {"policy", "optimiser"}
        assert actor.agent.rollout.next_frames is None
        assert actor.agent.rollout.values.shape[-1] == 1


@pytest.mark.slow
def test_overlapping_the_emulators_collects_the_same_rollout():
    plain, overlapped = (collected(policy="gru", overlap=overlap).rollout for overlap in (False, True))
    for name in ("actions", "starts", "rewards", "values", "log_probs", "final_values", "first_state"):
        torch.testing.assert_close(getattr(overlapped, name), getattr(plain, name))
    assert torch.equal(overlapped.next_frames.all, plain.next_frames.all)


@pytest.mark.parametrize("policy", ["cnn", "gru"])
def test_bf16_gives_nearly_the_same_gradient(policy):
    full, half = (gradients(collected(env="toys:Dots-v0", policy=policy, bf16=bf16)) for bf16 in (False, True))
    assert not torch.equal(full, half)
    assert torch.cosine_similarity(full, half, 0) > 0.98


@pytest.mark.slow
def test_the_compiled_loss_is_one_graph_with_the_same_gradient():
    with compiling_whole() as compiled:
        plain, fast = (gradients(collected(env="toys:Dots-v0", compile=choice)) for choice in (False, True))
    assert compiled == [train_rnd.policy_loss]
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-3)


EVERY_OPTION = {"whiten_obs": True, "shuffle": True, "normalise_advantages": True, "max_grad_norm": 1.0}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"policy": "gru"}, EVERY_OPTION])
def test_no_tensor_is_on_the_wrong_device_and_the_update_never_waits(settings):
    with StrictDevice() as device, acting(torch.device("meta"), env="toys:Dots-v0", **settings) as actor:
        device.waits = 0
        actor.collect()
        assert device.waits == 12  # the actions of each step, and nothing else
        metrics = train_rnd.update(actor.agent, train_rnd.estimate(actor.agent), 0)
        assert device.waits == 12
    assert metrics["loss/total"].is_meta
    with StrictDevice(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device="meta")[torch.tensor([0])]


@needs_cuda
@pytest.mark.parametrize("settings", [{"policy": "gru"}, EVERY_OPTION, {"bf16": True}, {"compile": True}])
def test_cuda_agrees_with_the_cpu(settings):
    on_gpu = collected(env="toys:Dots-v0", device=torch.device("cuda"), overlap=True, **settings)
    found = gradients(on_gpu)
    expected = gradients(collected(env="toys:Dots-v0", **settings | {"bf16": False, "compile": False}))
    assert torch.cosine_similarity(found, expected, 0) > 0.98
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_rnd.update(on_gpu, train_rnd.estimate(on_gpu), 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
