"""Mending the rewards that the emulator gets wrong when a game's score counter is full.

The emulator's reward is the change of that counter, so one that rolls over pays minus its whole range. The counter
is part of the emulator's state and the mending keeps none of its own, so it is exact across any save and restore.
"""

import functools
from typing import Any

import ale_py
import gymnasium

_SIX_DIGITS = """
    air_raid alien amidar asterix atlantis2 bank_heist battle_zone berzerk crossbow defender demon_attack donkey_kong
    elevator_action frostbite gopher gravitar jamesbond kangaroo koolaid krull lost_luggage mario_bros
    montezuma_revenge ms_pacman name_this_game pacman phoenix pooyan qbert riverraid road_runner sir_lancelot
    star_gunner time_pilot trondead up_n_down venture video_pinball yars_revenge zaxxon
"""

WRAPS_AT = {
    **dict.fromkeys(["frogger", "keystone_kapers", "king_kong", "tutankham"], 10_000),
    **dict.fromkeys(["carnival", "mr_do", "turmoil"], 100_000),
    "wizard_of_wor": 200_000,
    **dict.fromkeys(_SIX_DIGITS.split(), 1_000_000),
    "solaris": 10_000_000,
    "atlantis": 100_000_000,
}
"""The score that the emulator reads as 0 again."""

_MISREAD_EXCESS = {"hero": 222_221, "kung_fu_master": 666_665}
"""At 1,000,000 these fill the counter with signs that are no digits, which the emulator reads as this much more."""


def true_reward(game: str, reward: int) -> int:
    """The points gained in a step for which the emulator paid `reward`. No real penalty is half a counter's range."""
    counter_range = WRAPS_AT.get(game)
    if counter_range and reward < -counter_range // 2:
        return reward + counter_range
    excess = _MISREAD_EXCESS.get(game)
    if excess and reward > excess:
        return reward - excess
    return reward


def mended(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """`env`. If ale-py's own environment is inside it, that one's rewards are mended before any wrapper sees them."""
    if isinstance(env, gymnasium.Wrapper):
        env.env = mended(env.env)
    elif isinstance(env, ale_py.AtariEnv):
        mend: Any = functools.partial(true_reward, env._game)
        return gymnasium.wrappers.TransformReward(env, mend)
    return env
