"""Schedules: functions of the step, so that a resumed run needs no state for them."""

import math


def linear(start: float, end: float, step: float, duration: float) -> float:
    """`start` up to step 0, `end` from `duration` on, and a straight line between."""
    if step >= duration:
        return end
    return start + (end - start) * max(step, 0) / duration if duration else start


def exponential(start: float, end: float, step: float, time_constant: float) -> float:
    """`start` up to step 0, then closing in on `end` by a factor e every `time_constant` steps."""
    return end + (start - end) * math.exp(-max(step, 0) / time_constant)
