"""Which game an id means, and the record of one finished game."""

import functools
import re
from typing import NamedTuple

import ale_py
import gymnasium

gymnasium.register_envs(ale_py)


class Trail(NamedTuple):
    """Where a game went."""

    places: tuple[int, ...]
    """At the start, and after each step."""
    actions: tuple[int, ...] = ()
    """Those taken in the places, where they are worth counting."""
    deaths: tuple[int, ...] = ()
    """The places at which lives were lost."""
    pictures: tuple[tuple[int, bytes], ...] = ()
    """Each room, with a PNG of it."""


class Game(NamedTuple):
    """A whole game, over all its lives. An environment reports it as `info["game"]` on the last step."""

    score: float
    """Raw points."""
    length: int
    """Steps."""
    timed_out: bool
    rooms: tuple[int, ...] = ()
    trail: Trail | None = None
    waypoint: int | None = None
    """In a game that was held against a route: the furthest one that it reached."""


def _is_atari(spec: gymnasium.envs.registration.EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


@functools.cache
def _games() -> dict[str, str]:
    names = {spec.kwargs["game"] for spec in gymnasium.registry.values() if _is_atari(spec)}
    return {name.replace("_", ""): name for name in sorted(names)}


def bare_name(env_id: str) -> str:
    """An id without case, namespace, version or protocol suffix."""
    name = re.sub(r"^(ale_py:)?(ale/)?|(noframeskip|deterministic)?(-v[045])?$", "", env_id.strip().lower())
    return re.sub(r"[_\- ]", "", name)


def atari_game(env_id: str) -> str | None:
    """The ROM name for any spelling of an Atari game, or None. An id picks the game and never the protocol."""
    if env_id in gymnasium.registry and not _is_atari(gymnasium.registry[env_id]):
        return None
    return _games().get(bare_name(env_id))


def known_ids() -> list[str]:
    """Every game, and every other registered environment."""
    return [*_games().values(), *(name for name, spec in gymnasium.registry.items() if not _is_atari(spec))]
