"""Published scores. Those of random play and of people are from DeepMind's DQN Zoo, under no-op starts."""

import csv
import functools
from pathlib import Path
from typing import Any, NamedTuple

_DATA = Path(__file__).parent / "data"


class Point(NamedTuple):
    """One published score."""

    agent: str
    steps: int
    score: float
    protocol: str
    source: str


@functools.cache
def _rows(name: str) -> list[dict[str, str]]:
    with (_DATA / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def random_and_human(game: str) -> tuple[float, float] | None:
    """The two ends of the human-normalised scale, for the 57 usual games."""
    ends = ((float(row["random"]), float(row["human"])) for row in _rows("human_scores.csv") if row["game"] == game)
    return next(ends, None)


def human_normalised(game: str, score: Any) -> Any:
    """0 is random play and 1 is the human's score. None outside the 57 games."""
    ends = random_and_human(game)
    return ends and (score - ends[0]) / (ends[1] - ends[0])


def published(game: str) -> list[Point]:
    """Every point known for `game`."""
    rows = [row for row in _rows("published.csv") if row["game"] == game]
    return [Point(r["agent"], int(r["steps"]), float(r["score"]), r["protocol"], r["source"]) for r in rows]
