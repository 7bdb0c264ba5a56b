"""The settings of finding a route and of practising it."""

import dataclasses
from typing import Annotated, Literal

from atarilab.config.settings import (
    ADJUSTABLE,
    Count,
    Formerly,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Range,
    Settings,
)
from atarilab.routes.scout import SURVIVAL


@dataclasses.dataclass(frozen=True)
class RouteConfig(Settings):
    """How a route is searched for, shortened and practised."""

    cells: Literal["screen", "ram"] = "screen"
    """What tells states apart: the screen and the score, or RAM's level, room, position and items (Montezuma)."""
    cell_size: Annotated[int, Range(1, 64)] = 8
    """Pixels of the player's position that share a cell."""
    search_steps: PositiveCount = 1_000_000
    """Steps of search. They count in total_steps."""
    enough_points: Count = 0
    """End the search as soon as a route has this many points in one level. 0 means never."""
    trip_steps: Annotated[int, Range(2 * SURVIVAL, 4096)] = 64
    """Random steps from a restored cell, unless a life is lost first. One trajectory in 16 is four times as long."""
    keep_action: Fraction = 0.85
    """Chance that a random step repeats the action before it."""
    shorten_steps: Count = 500_000
    """The most steps to spend on short cuts. About 200 for each waypoint are enough. 0 keeps the route as found."""
    practice_steps: Annotated[Count, ADJUSTABLE] = 0
    """Steps of practice after which the search goes on from where the policy gets to. 0 means one search only."""
    spare_lives: Count = 2
    """The most lives that later searches may spend. Each is allowed only once one has found nothing without it."""

    attempt_steps: PositiveCount = 128
    """A practice attempt is cut off after this many steps."""
    patience: PositiveCount = 50
    """An attempt has failed after this many steps without progress, beyond any that the route waits there."""
    progress_reward: Positive = 0.05
    """Paid for each waypoint passed, and taken back for going back. The route has one about every step."""
    points_reward: NonNegative = 0.5
    """Multiplies the game's reward, after any clipping."""
    failure_cost: Annotated[NonNegative, Formerly(0.0, binds_weights=False)] = 4.0
    """Waypoints' pay that a failed attempt loses."""
    pauses: Annotated[Fraction, Formerly(0.0, binds_weights=False)] = 0.06
    """Chance in a step that the policy is made to wait, times the share of attempts that die just ahead."""
    exact_points: bool = False
    """Points that the route does not score fail an attempt, unpaid. They may cost an item that it needs later."""
    own_starts: Fraction = 0.75
    """Share of attempts that start in a state that the policy reached itself, not in the route's."""
    recovery: Fraction = 0.15
    """Chance that the attempt after a lost life goes on from there."""
