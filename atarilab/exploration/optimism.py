"""Adding to Q-values for rarely taken actions: OPIQ (Rashid et al., 2020), and DORA's action bonus."""

from collections.abc import Callable

import torch
from torch import Tensor

from atarilab.errors import UsageError
from atarilab.exploration.bonus import Bonus, States, checked
from atarilab.exploration.dora import Dora
from atarilab.exploration.settings import ReplayBonusConfig


def check(config: ReplayBonusConfig, bonus: Bonus | None) -> None:
    """Refuses optimism that `bonus` cannot give."""
    if config.optimism_action or config.optimism_bootstrap:
        if bonus is None or not bonus.defines("counts"):
            raise UsageError(
                f"OPIQ's optimism comes from visit counts, and --bonus {config.bonus} has none. Use --bonus simhash "
                "or cells, with --bonus-scale 0 if you want no bonus in the reward."
            )
        if not bonus.setup.per_action:
            raise UsageError("counts per state favour no action over another, so OPIQ needs --bonus-per action.")
    if config.dora_action and not isinstance(bonus, Dora):
        raise UsageError("--dora-action is computed from DORA's E-values, so it needs --bonus dora.")
    if config.eval_optimism and not acts(config):
        raise UsageError("--eval-optimism has nothing to add. Set --optimism-action or --dora-action, or drop it.")


def acts(config: ReplayBonusConfig) -> bool:
    """Whether anything is added to Q when acting."""
    return bool(config.optimism_action or config.dora_action)


def from_counts(bonus: Bonus, states: States, scale: float, decay: float) -> Tensor:
    """[B, A] C / (N + 1)^M."""
    return scale * (bonus.counts(states).float() + 1) ** -decay


def for_acting(config: ReplayBonusConfig, bonus: Bonus, states: States) -> Tensor:
    """[B, A] What is added to Q when acting."""
    if isinstance(bonus, Dora):
        return config.dora_action * bonus.action_bonuses(states.frames)
    return from_counts(bonus, states, config.optimism_action, config.optimism_decay)


def unstored(bonus: Bonus, obs: Tensor) -> States:
    """Observations [B, ...] from outside training, such as an evaluation's."""
    frames = obs[:, -bonus.setup.frame_shape[0] :]
    envs = list(range(len(obs)))
    fresh = States(frames=frames, obs=obs, envs=envs, starts=False)
    return States(frames=frames, obs=obs, keys=lambda: checked(bonus.key(fresh), len(obs), dtype=torch.long))


def in_evaluation(config: ReplayBonusConfig, bonus: Bonus | None) -> Callable[[Tensor], Tensor] | None:
    """From observations [B, ...] to what is added to their Q-values, or None if nothing is."""
    if bonus is None or not config.eval_optimism:
        return None
    return lambda obs: for_acting(config, bonus, unstored(bonus, obs))
