"""Playing given actions from saved states, without sticky actions, and reporting what was seen."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import zstandard

from atarilab.routes import avatar, cell_features
from atarilab.routes.cell_features import Bearing, CellFeatures

SURVIVAL = 8
"""A state counts only if the player outlived it by this many steps. One in mid-fall would be a trap."""
_PROBES = 40
_STEPS_BETWEEN_PROBES = 8
_PROBE_STEPS = 3


class Kit(NamedTuple):
    """What all the scouts of a run share. Plain values only."""

    ram: bool
    shades: tuple[int, ...]
    pixels: tuple[int, ...]
    start: bytes
    """The emulator at the game's start. Other states are compressed against it, to a thirtieth of their size."""


class Plan(NamedTuple):
    """A trajectory to make."""

    state: bytes
    points: int
    actions: bytes
    bearing: Bearing = Bearing()
    spare_lives: int = 0
    """Those that it may lose, and go on."""


class Find(NamedTuple):
    """A state on a trajectory, after `steps` of its actions."""

    steps: int
    features: CellFeatures
    state: bytes
    bearing: Bearing
    lives_lost: int = 0


class Trajectory(NamedTuple):
    """How a plan went."""

    steps: int
    finds: list[Find]


def equip(game: Any, ram: bool, random: np.random.Generator, needs_player: bool = False) -> tuple[Kit, int]:
    """The kit for a game that has just been reset, and the steps spent on learning what its player looks like."""
    start = game.save_emulator()
    pairs = []

    def hold(action: int, steps: int) -> np.ndarray:
        for _ in range(steps):
            game.play(action, 0.0)
        return game.screen.copy()

    probes = 0 if ram and not needs_player else _PROBES
    for walk, *two in random.integers(game.action_space.n, size=(probes, 3)).tolist():
        hold(walk, _STEPS_BETWEEN_PROBES)
        state = start if game.ale.game_over() else game.save_emulator()
        screens = []
        for action in two:
            game.restore(state)
            screens.append(hold(action, _PROBE_STEPS))
        pairs += [(screens[0], screens[1]), (screens[1], screens[0])]
    player = avatar.recognise(pairs)
    kit = Kit(ram, player.shades, player.pixels, start)
    return kit, probes * (_STEPS_BETWEEN_PROBES + 2 * _PROBE_STEPS)


class Scout:
    """One game, with its kit."""

    def __init__(self, game: Any, kit: Kit) -> None:
        self.game = game
        self.kit = kit
        self._avatar = avatar.Avatar(kit.shades, kit.pixels)
        against = zstandard.ZstdCompressionDict(kit.start, zstandard.DICT_TYPE_RAWCONTENT)
        self._compressor = zstandard.ZstdCompressor(dict_data=against)
        self._decompressor = zstandard.ZstdDecompressor(dict_data=against)
        self._bearing = Bearing()
        self.lives_lost = 0
        """In the latest `walk`, so far."""
        self.start = self._compressor.compress(kit.start)

    def see(self, points: int) -> CellFeatures:
        """The state that the last step led to."""
        if self.kit.ram:
            return cell_features.see_ram(self.game, points)
        return cell_features.see_screen(self.game, points, self._avatar)

    def save(self) -> bytes:
        """The emulator, compressed."""
        return self._compressor.compress(self.game.save_emulator())

    def restore(self, state: bytes, *rest: Any) -> None:
        """Takes what `save` gave, and then the other arguments of the game's `restore`."""
        self.game.restore(self._decompressor.decompress(state), *rest)

    def walk(self, plan: Plan) -> Iterator[CellFeatures]:
        """What each step leads to. One that loses points, the game or a life too many is the last, and yields none."""
        self.restore(plan.state)
        ale = self.game.ale
        points = plan.points
        self._bearing = plan.bearing
        self.lives_lost = 0
        lives = ale.lives()
        for action in plan.actions:
            reward = self.game.play(action, 0.0)
            self.lives_lost += ale.lives() < lives
            if reward < 0 or self.lives_lost > plan.spare_lives or ale.game_over():
                return
            lives = ale.lives()
            features = self.see(points + int(reward))
            points = features.points
            self._bearing = self._bearing.after(features)
            yield features._replace(column=self._bearing.column)

    def travel(self, plans: Sequence[Plan], grain: int) -> list[Trajectory]:
        """Each trajectory's finds are the first state in every spot that it passed."""
        trajectories = []
        for plan in plans:
            finds: dict[tuple[int, ...], Find] = {}
            steps = 0
            lives_lost = 0
            for steps, features in enumerate(self.walk(plan), 1):
                if self.lives_lost > lives_lost:
                    lives_lost = self.lives_lost
                    finds = {spot: find for spot, find in finds.items() if find.steps < steps - SURVIVAL}
                spot = features.column, *features.spot(grain)
                if steps <= len(plan.actions) - SURVIVAL and spot not in finds:
                    finds[spot] = Find(steps, features, self.save(), self._bearing, lives_lost)
            safe = [find for find in finds.values() if find.steps <= steps - SURVIVAL]
            trajectories.append(Trajectory(min(steps + 1, len(plan.actions)), safe))
        return trajectories
