"""Published scores. Those of random play and of people are from DeepMind's DQN Zoo, under no-op starts."""

import csv
import functools
from pathlib import Path
from typing import Any, NamedTuple

DATA = Path(__file__).parent / "data"


class Point(NamedTuple):
    """One published score."""

    agent: str
    steps: int
    score: float
    protocol: str
    source: str


@functools.cache
def rows(name: str) -> list[dict[str, str]]:
    """Those of a shipped CSV file."""
    with (DATA / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def random_and_human(game: str) -> tuple[float, float] | None:
    """The two ends of the human-normalised scale, for the 57 usual games."""
    ends = ((float(row["random"]), float(row["human"])) for row in rows("human_scores.csv") if row["game"] == game)
    return next(ends, None)


def human_normalised(game: str, score: Any) -> Any:
    """0 is random play and 1 is the human's score. None outside the 57 games."""
    ends = random_and_human(game)
    if ends is None:
        return None
    random, human = ends
    return (score - random) / (human - random)


def published(game: str) -> list[Point]:
    """Every point known for `game`."""
    return [
        Point(
            agent=row["agent"],
            steps=int(row["steps"]),
            score=float(row["score"]),
            protocol=row["protocol"],
            source=row["source"],
        )
        for row in rows("published.csv")
        if row["game"] == game
    ]
