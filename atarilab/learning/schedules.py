"""Schedules: functions of the step, so that a resumed run needs no state for them."""


def linear(start: float, end: float, step: float, duration: float) -> float:
    """`start` up to step 0, `end` from `duration` on, and a straight line between."""
    if step >= duration:
        return end
    return start + (end - start) * max(step, 0) / duration if duration else start
