"""The run as ranks other than 0 see it: they keep step with its saves, and write and show nothing."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

from atarilab.environments.games import Game
from atarilab.errors import UsageError
from atarilab.runs.run import Run
from atarilab.system import signals


class Follower(Run):
    """Gets its state from rank 0, so it needs no access to the run folder."""

    def __enter__(self) -> Self:
        nothing: Any = None
        self.dir, config, self.step, states = self.ranks.broadcast(nothing)
        theirs = type(self.config).from_values(config)
        # The budget sets the learning rate's decay, so with another the weights would drift apart.
        changed = self.config.conflicts(theirs)
        if self.config.total_steps != theirs.total_steps:
            changed.append("total_steps")
        if changed:
            raise UsageError(f"rank {self.ranks.rank} has another {changed[0]} than rank 0. Give all one command.")
        for name, state in states.items():
            self.parts[name].load_state_dict(state)
        self.deadline = math.inf
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(self._stop)
        self._choose_kernels(self._stack)
        if "run" not in states:
            self.save()
        self._agree()
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, _: object) -> bool:
        with self._stack:
            needs_saving = error is None and not self.ranks.broadcast(False)
            if needs_saving:
                self.save()
        return isinstance(error, signals.Abandoned)

    @property
    def _wants_to_go_on(self) -> bool:
        """Only rank 0 knows when the run is over."""
        return not self.told_to_stop

    def announce(self, protocol: str, memory: str = "") -> None:
        pass

    def start_training(self) -> None:
        pass

    def add_games(self, games: Iterable[tuple[int, Game]]) -> None:
        pass

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._logged_step = self.step

    def save(self) -> None:
        self._take()

    def _take(self) -> Any:
        return [part.state_dict() for part in self.parts.values()]
