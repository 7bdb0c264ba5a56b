"""What one part of the check finds."""

import dataclasses
import traceback
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One line of the check."""

    name: str
    ok: bool
    detail: str
    measured: dict[str, Any] = dataclasses.field(default_factory=dict)


def attempt(name: str, work: Callable[[str], Outcome]) -> Outcome:
    """Whatever `work(name)` raises is its outcome, so that the other parts are still tried."""
    try:
        return work(name)
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return Outcome(name, False, cause, {"traceback": traceback.format_exc()})
