"""How a policy fares in each stage of its route. The trainer keeps it in route.json, and the report reads it."""

import base64
import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from atarilab.environments.games import Trail
from atarilab.errors import note
from atarilab.routes import cell_features
from atarilab.routes.curriculum import Curriculum
from atarilab.routes.practice import STAGE
from atarilab.storage import files

_FILE = "route.json"


class Stage(NamedTuple):
    """A few waypoints of the route."""

    points: int
    """Gained before it, in its level."""
    room: int | None
    died: float
    """The share of recent attempts that entered it and lost a life in it."""
    stalled: float
    strayed: float
    games_ended: int
    """Games of the last evaluation that got this far and no further."""
    twin: int | None
    """The stage in which the policy sees much the same, but has to go another way."""
    places: list[int]
    """Of its steps, in a game with a map."""
    level: int = 1

    @property
    def standing(self) -> str:
        """Its points in words, with the level if that is not the first."""
        return cell_features.in_words((self.level - 1) * cell_features.LEVEL + self.points)

    @property
    def failure_rate(self) -> float:
        return self.died + self.stalled + self.strayed


@dataclasses.dataclass(frozen=True)
class RouteMap:
    """The stages, in order."""

    stages: list[Stage]
    games: int
    """In the last evaluation. Those that ended in no stage reached the route's end."""
    pictures: dict[int, bytes]
    """A PNG, by room."""

    @classmethod
    def of(cls, trail: Trail | None, curriculum: Curriculum, twins: Mapping[int, int], reached: Sequence[int]) -> Self:
        """`reached` has the furthest waypoint of each game in the last evaluation."""
        course = curriculum.course
        last_stage = len(curriculum.cause_rates) - 1
        ended = collections.Counter(waypoint // STAGE for waypoint in reached if waypoint < course.end)
        twin_stages = collections.defaultdict(list)
        for waypoint, twin in twins.items():
            twin_stages[waypoint // STAGE].append(min(twin // STAGE, last_stage))
        places = trail.places if trail else ()
        stages = []
        for number, (died, stalled, strayed) in enumerate(curriculum.cause_rates.round(3).tolist()):
            first = course.waypoints[number * STAGE]
            indices = course.indices[number * STAGE : (number + 1) * STAGE + 1]
            stage = Stage(
                points=first.points % cell_features.LEVEL,
                room=first.room,
                died=died,
                stalled=stalled,
                strayed=strayed,
                games_ended=ended[number],
                twin=max(twin_stages[number], key=twin_stages[number].count, default=None),
                places=list(places[indices[0] : indices[-1] + 1]),
                level=first.level + 1,
            )
            stages.append(stage)
        return cls(stages, len(reached), dict(trail.pictures) if trail else {})

    def games_through(self) -> list[int]:
        """For each stage, the games that got through it."""
        left = self.games
        through = []
        for stage in self.stages:
            left -= stage.games_ended
            through.append(left)
        return through

    def what_tells_apart(self, stage: Stage) -> str:
        """From its twin, in words. Empty if it has none."""
        if stage.twin is None:
            return ""
        if self.stages[stage.twin].standing == stage.standing:
            return "only motion"
        return "only motion, the score and what has been collected"

    def write(self, run_dir: Path) -> None:
        """Replaces the file."""
        pictures = {room: base64.b64encode(png).decode() for room, png in self.pictures.items()}
        content = {"games": self.games, "stages": [stage._asdict() for stage in self.stages], "pictures": pictures}
        with files.replacing(run_dir / _FILE) as file:
            file.write(json.dumps(content).encode())

    @classmethod
    def read(cls, run_dir: Path) -> Self | None:
        """What `write` left, if anything."""
        if not (run_dir / _FILE).is_file():
            return None
        try:
            content = json.loads((run_dir / _FILE).read_bytes())
            pictures = {int(room): base64.b64decode(text) for room, text in content["pictures"].items()}
            return cls([Stage(**stage) for stage in content["stages"]], content["games"], pictures)
        except (OSError, ValueError, KeyError, TypeError):
            note(f"{run_dir / _FILE} is damaged, so the route is not shown. The run's next log point renews it.")
            return None
