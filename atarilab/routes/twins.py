"""Places that a route passes twice and leaves in different ways. A policy without memory can confuse them."""

from collections.abc import Sequence

import numpy as np

from atarilab.routes import cell_features
from atarilab.routes.course import GRAIN, Course
from atarilab.routes.practice import STAGE

_LEAST_APART = 2 * STAGE  # waypoints
_OTHER_WAY = 3 * GRAIN  # pixels between the two positions, a stage later
_OTHER_SHADE = 16


def find(course: Course, frames: Sequence[np.ndarray]) -> dict[int, int]:
    """For each waypoint that has one, the other waypoint that looks most like it.

    `frames` has the policy's newest frame after each of the route's steps.
    """
    positions = np.array([(waypoint.x, waypoint.y) for waypoint in course.waypoints])
    moves = np.diff(positions, axis=0, prepend=positions[:1])
    walked = np.cumsum(moves * (np.abs(moves).max(1, keepdims=True) <= cell_features.ACROSS), axis=0)
    headings = walked[STAGE:] - walked[:-STAGE]  # the last stage has none
    numbers = np.arange(len(headings))
    positions = positions[numbers]
    seen = np.array([frames[index].ravel() for index in course.indices], np.int16)
    twins = {}
    for number in numbers.tolist():
        is_here = np.abs(positions - positions[number]).max(1) <= GRAIN
        goes_elsewhere = np.abs(headings - headings[number]).max(1) > _OTHER_WAY
        others = np.flatnonzero(is_here & goes_elsewhere & (np.abs(numbers - number) >= _LEAST_APART))
        differences = (np.abs(seen[others] - seen[number]) > _OTHER_SHADE).mean(1)
        if len(others) and differences.min() <= cell_features.SAME_SCENE:
            twins[number] = int(others[differences.argmin()])
    return twins
