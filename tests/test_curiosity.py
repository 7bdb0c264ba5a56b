"""ICM and E3B against their formulas, worked out naively in float64."""

import numpy as np
import pytest
import torch

from atarilab.errors import UsageError
from atarilab.exploration import catalogue
from atarilab.exploration.bonus import States, Transitions

ACTIONS = 3


def build(name, num_envs=1, **own):
    own = {"features": 5, "hidden": 7} | own
    settings = {"bonus": name, "whiten_bonus": False} | {f"{name}_{key}": value for key, value in own.items()}
    return catalogue.build((4,), ACTIONS, False, settings, num_envs=num_envs)


def steps(obs, next_obs, **more):
    return Transitions(state=States(obs=obs), next_state=States(obs=next_obs), **more)


def dense(layer, x):
    return x @ layer.weight.detach().double().numpy().T + layer.bias.detach().double().numpy()


def mlp(network, *inputs):
    return dense(network[2], np.maximum(dense(network[0], np.concatenate(inputs, 1)), 0))


def phi(bonus, obs):
    return dense(bonus.projection, np.maximum(dense(bonus.encoder.linear, obs.double().numpy()), 0))


def inverse_loss(bonus, obs, next_obs, actions):
    odds = np.exp(mlp(bonus.inverse_model, phi(bonus, obs), phi(bonus, next_obs)))
    return -np.log(odds[np.arange(len(odds)), actions] / odds.sum(1))


@torch.no_grad()
def test_icm_pays_the_forward_error_and_learns_both_models():
    bonus = build("icm")
    obs, next_obs = torch.randn(2, 9, 4)
    actions = np.arange(9) % ACTIONS
    batch = steps(obs, next_obs, actions=torch.tensor(actions))
    predicted = mlp(bonus.forward_model, phi(bonus, obs), np.eye(ACTIONS)[actions])
    error = ((predicted - phi(bonus, next_obs)) ** 2).mean(1)
    assert predicted.shape == (9, 5)
    assert bonus.forward_model[0].out_features == 7
    assert bonus.reward(batch).numpy() == pytest.approx(error, rel=1e-4)
    assert bonus.loss(batch).numpy() == pytest.approx(error + inverse_loss(bonus, obs, next_obs, actions), rel=1e-4)


def test_only_the_inverse_model_trains_icms_features():
    bonus = build("icm")
    batch = steps(*torch.randn(2, 9, 4), actions=torch.arange(9) % ACTIONS)
    inverse = bonus.inverse_loss(bonus.features(batch.state), bonus.features(batch.next_state), batch.actions)
    (expected,) = torch.autograd.grad(inverse.sum(), bonus.projection.weight)
    bonus.loss(batch).sum().backward()
    assert torch.allclose(bonus.projection.weight.grad, expected)
    assert all(weight.grad.any() for weight in bonus.trained_parameters())


@torch.no_grad()
@pytest.mark.parametrize("ridge", [0.001, 2.0])
def test_e3b_is_the_quadratic_form_of_each_episodes_inverted_covariance(ridge):
    bonus = build("e3b", num_envs=3, ridge=ridge)
    episodes = [[], [], []]
    next_obs = torch.zeros(3, 4)
    for t in range(60):
        starts = torch.tensor([t == 0, t % 7 == 0, t in (0, 1, 40)])
        obs = torch.where(starts[:, None], torch.randn(3, 4), next_obs)
        next_obs = torch.randn(3, 4)
        expected = []
        for episode, start, features, new in zip(episodes, starts, phi(bonus, obs), phi(bonus, next_obs), strict=True):
            if start:
                episode.clear()
            episode.append(features)
            covariance = ridge * np.eye(5) + sum(np.outer(seen, seen) for seen in episode)
            expected.append(new @ np.linalg.inv(covariance) @ new)
        assert bonus.episodic(steps(obs, next_obs, starts=starts)).tolist() == pytest.approx(expected, rel=1e-4)
    actions = np.arange(3)
    loss = bonus.loss(steps(obs, next_obs, actions=torch.tensor(actions)))
    assert loss.numpy() == pytest.approx(inverse_loss(bonus, obs, next_obs, actions), rel=1e-4)


def test_e3b_on_one_hot_features_is_one_over_the_episodes_count():
    bonus = build("e3b", features=4, ridge=0.5)
    bonus.features = lambda states: states.obs
    path = torch.eye(4)[[0, 1, 0, 1, 1, 2], None]
    paid = [bonus.episodic(steps(path[t], path[t + 1], starts=torch.tensor([t == 0]))).item() for t in range(5)]
    assert paid == pytest.approx([1 / (count + 0.5) for count in (0, 1, 1, 2, 0)])


@pytest.mark.parametrize("name", ["icm", "e3b"])
def test_continuous_actions_are_refused(name):
    with pytest.raises(UsageError, match="needs Discrete ones"):
        catalogue.build((4,), 0, False, {"bonus": name})
