"""Worker processes that train side by side, and report to the one process that owns the run.

Workers take steps until their sum reaches a limit that the owner sets, and then idle. So an evaluation is never
overtaken, however long it takes.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import connection
from typing import Any, Self

import numpy as np

from atarilab.environments import shard
from atarilab.environments.games import Game
from atarilab.errors import RunError, UsageError
from atarilab.kernels import switch
from atarilab.learning.means import Means
from atarilab.system import processes, signals

_TICK = 0.2  # seconds between a worker's reports
_NAP = 0.02
_START_UP = 300.0  # extra seconds for a worker's first word: it imports torch, perhaps from a slow disk
_DISMISSED = -1
_LIMIT, _STEPS_BEFORE, _FIRST_WORKER = range(3)  # places on the shared board


class WorkerError(RunError):
    """A worker has raised, died or hung."""


@dataclasses.dataclass
class Report:
    """What a worker has done since its last report."""

    steps: int = 0
    games: list[Game] = dataclasses.field(default_factory=list)
    means: Means = dataclasses.field(default_factory=Means)
    idle_at: int | None = None
    """The limit at which it is waiting, if it is."""


class WorkerLink:
    """A worker's side of the group."""

    def __init__(self, index: int, pipe: connection.Connection, board: shard.SharedArray) -> None:
        self.index = index
        self._pipe = pipe
        self._board = board.view()
        self._report = Report()
        self._sent_at = 0.0

    @property
    def step(self) -> int:
        """The run's step: the sum over all workers. Each writes its own place only, so no lock is needed."""
        return int(self._board[_STEPS_BEFORE:].sum())

    def wait_for_work(self) -> bool:
        """Idles while the group is at its limit. False once the worker is dismissed."""
        while True:
            limit = int(self._board[_LIMIT])
            if self.step < limit:
                self._report.idle_at = None
                return True
            if limit == _DISMISSED:
                self.send(urgent=True)
                return False
            news = self._report.idle_at != limit
            self._report.idle_at = limit
            self.send(urgent=news)
            time.sleep(_NAP)

    def turns(self) -> Iterator[bool]:
        """Yields whenever there is work to do, until the worker is dismissed."""
        return iter(self.wait_for_work, False)

    def add(self, steps: int, games: Sequence[Game], metrics: Mapping[str, float]) -> None:
        """Counts one update."""
        self._board[_FIRST_WORKER + self.index] += steps
        self._report.steps += steps
        self._report.games += games
        self._report.means.add(metrics)
        self.send(urgent=False)

    def send(self, urgent: bool) -> None:
        """Reports, if it is urgent or a tick has passed."""
        if urgent or time.monotonic() - self._sent_at >= _TICK:
            self._pipe.send(self._report)
            self._report = Report(idle_at=self._report.idle_at)
            self._sent_at = time.monotonic()


def _serve(
    index: int, pipe: connection.Connection, board: shard.SharedArray, fast: bool, work: Callable[..., None], *args: Any
) -> None:
    signals.leave_to_parent()
    processes.die_with_parent()
    link = WorkerLink(index, pipe, board)
    try:
        with switch.fast_kernels(fast):
            work(link, *args)
    except Exception as error:
        link.send(urgent=True)
        diverged = isinstance(error, FloatingPointError)
        pipe.send(shard.Failure(str(error), diverged) if diverged else shard.Failure.of(error))


class WorkerGroup:
    """Runs `work(link, *args)` in `size` spawned processes. They begin idle, at `step`."""

    def __init__(self, size: int, step: int, hang_seconds: float, work: Callable[..., None], *args: Any) -> None:
        board = shard.SharedArray((_FIRST_WORKER + size,), np.int64)
        self._board = board.view()
        self._board[_LIMIT] = self._board[_STEPS_BEFORE] = step
        self._hang_seconds = hang_seconds
        self._silences = np.full(size, -_START_UP)
        self._idle_at: list[int | None] = [None] * size
        self._reports: list[Report] = []
        self._pipes: list[connection.Connection] = []
        self._workers = []
        in_main_script = work.__module__ == "__main__"
        for index in range(size):
            ours, theirs = processes.SPAWN.Pipe(duplex=False)
            arguments = (index, theirs, board, switch.enabled, work, *args)
            self._workers.append(processes.start(_serve, *arguments, import_main=in_main_script))
            self._pipes.append(ours)
            theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()

    @property
    def idle(self) -> bool:
        """Whether every worker waits at the limit, and has reported all its steps."""
        return all(limit == self._board[_LIMIT] for limit in self._idle_at)

    def allow(self, limit: int) -> None:
        """Lets the workers go on until the run's step reaches `limit`."""
        self._board[_LIMIT] = limit

    def listen(self) -> None:
        """Waits one tick, and takes in the reports. Raises WorkerError if a worker has failed."""
        time.sleep(_TICK)
        self._silences += _TICK  # counted in ticks, not by the clock, as the whole job may have been suspended
        for index in range(len(self._pipes)):
            cause = self._read(index)
            if cause:
                raise WorkerError(f"worker {index} {cause}")
        if self._silences.max() > self._hang_seconds:
            raise WorkerError(
                f"worker {self._silences.argmax()} has hung: no word for {self._hang_seconds:g} seconds. "
                "If it is only slow, raise --hang-seconds."
            )

    def take_reports(self) -> list[Report]:
        """The reports that have come in since the last call."""
        reports = self._reports
        self._reports = []
        return reports

    def dismiss(self) -> None:
        """Ends the workers, and reads their last reports."""
        self._board[_LIMIT] = _DISMISSED
        processes.end(self._workers)
        with contextlib.ExitStack() as stack:
            for index, pipe in enumerate(self._pipes):
                stack.callback(pipe.close)
                self._read(index)

    def _read(self, index: int) -> str | None:
        """Takes in a worker's reports. Returns what became of it, if it has ended."""
        try:
            while self._pipes[index].poll():
                message = self._pipes[index].recv()
                if isinstance(message, shard.Failure):
                    if message.diverged:  # the shared weights are the cause, and must not be saved
                        raise FloatingPointError(message.traceback)
                    if message.refused:
                        raise UsageError(message.traceback)
                    return f"raised:\n{message.traceback}"
                self._reports.append(message)
                self._idle_at[index] = message.idle_at
                self._silences[index] = 0
        except (EOFError, OSError):
            return f"{processes.cause_of_death(self._workers[index])}."
        return None
