"""Where on its course a player is, step by step and through lost lives."""

import dataclasses

from atarilab.routes.cell_features import Bearing, CellFeatures, moved
from atarilab.routes.course import GRAIN, LEAP, Course

_ON_COURSE = 2 * GRAIN  # pixels
_OFF_COURSE_COST = 1 / 8  # waypoints for a pixel, which is half of what walking it gains
_WALKED_ON = 8  # waypoints past a lost life, by which the next one has surely begun


@dataclasses.dataclass
class Follower:
    """Plain values only, as checkpoints hold it."""

    progress: int = 0
    """The furthest waypoint of this life."""
    bearing: tuple[int, int | None] = (0, None)
    position: tuple[int, int] | None = None
    """Where the player was last seen."""
    nearest: int | None = None
    potential: float | None = None
    """The nearest waypoint's number, less a cost for the distance from it."""
    died_at: int | None = None
    """The waypoint of a lost life, until the next one begins."""
    lost: bool = False
    """A new life began somewhere else, and it has not met the course since."""
    lives_spent: int = 0
    """How many of the route's spent lives are behind it."""

    @property
    def at(self) -> int:
        """The waypoint that it was last nearest to."""
        return self.progress if self.nearest is None else self.nearest

    def lose_life(self, course: Course) -> bool:
        """Returns whether that is a setback, as it is unless the route spends a life here too."""
        due = [life for life in course.lives_spent_at(self.at) if life > self.lives_spent]
        if due:
            self.lives_spent = due[0]
            return False
        self.died_at = self.at
        return True

    def look_everywhere(self) -> None:
        """The next waypoint that it meets counts, however far along the course that is."""
        self.lost = True

    def move(self, course: Course, features: CellFeatures) -> float:
        """Takes the state after a step, and returns the change of potential (Ng et al., 1999). A new life has none."""
        before = self.position or (features.x, features.y)
        column, last_x = self.bearing
        if features.has_position:
            self.position = (features.x, features.y)
            if self.died_at is not None and moved(before, self.position) > LEAP:
                last_x = None  # it was put there, and crossed no edge
                self.died_at = None
                self.potential = None
                self.look_everywhere()
        if (least := course.least(features)) > self.progress:
            self._rejoin(least)
            column, last_x = course.bearings[least].column, None
        column, last_x = Bearing(column, last_x).after(features)
        self.bearing = (column, last_x)
        features = features._replace(column=column)
        if self.lost:
            self._rejoin(course.locate(features, range(course.end + 1)))
        potential = self.potential
        if features.scene not in course.finales and (found := course.nearest(features, before, self.at)):
            self.nearest, distance = found
            self.potential = self.nearest - _OFF_COURSE_COST * distance
            if distance <= _ON_COURSE:
                self.progress = max(self.progress, self.nearest)
        if course.has_all_points(features):
            self.progress = course.end
        if self.died_at is not None and self.at > self.died_at + _WALKED_ON:
            self.died_at = None
        return 0.0 if potential is None or self.potential is None else self.potential - potential

    def _rejoin(self, waypoint: int | None) -> None:
        if waypoint is not None:
            self.progress = waypoint
            self.nearest = waypoint
            self.potential = None
            self.lost = False
