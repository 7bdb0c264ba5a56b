"""Running a search: starting trials, pruning them, and going on with those that were interrupted. It needs Optuna."""

import collections
import concurrent.futures
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from atarilab.errors import RunError
from atarilab.sweeps import sharing, study, trial_runs
from atarilab.sweeps.job import FAILED, FINISHED, KILLED, STOPPED, Job, Outcome
from atarilab.sweeps.space import Space
from atarilab.sweeps.study import State, Study, Trial

_POLL_SECONDS = 0.2
_MOST_FAILURES_IN_A_ROW = 3


@dataclasses.dataclass
class _Running:
    trial: Trial
    jobs: list[Job]
    progress: trial_runs.Progress
    reported: set[int]
    pruned: threading.Event
    outcome: concurrent.futures.Future[Outcome]


def _describe(params: Mapping[str, Any]) -> str:
    return " ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in params.items()
    )


def _show(state: str, trial: Trial, detail: str = "") -> None:
    line = f"{state:<9} trial={trial.number} ({_describe(trial.params)})"
    print(f"{line}: {detail}" if detail else line, flush=True)


def summary(space: Space, trials: Study) -> str:
    """The count of trials in each state, and the best one."""
    counts = (
        f"Trials in {space.out}: {trials.count(State.COMPLETE)} finished, {trials.count(State.PRUNED)} pruned, "
        f"{trials.count(State.FAIL)} failed, {trials.count(State.RUNNING)} begun, {trials.left()} to start."
    )
    best = trials.best()
    if best is None:
        return counts
    return (
        f"{counts}\nThe best is trial={best.number} ({_describe(best.params)}), with {space.config.metric} "
        f"{best.value:.4g}. Its settings are in {space.out / study.BEST}."
    )


class _Search:
    """Only the calling thread touches the study. Each other thread waits on one trial's processes."""

    def __init__(self, space: Space, trials: Study, at_once: int, cores: int, should_stop: Callable[[], bool]) -> None:
        self._space = space
        self._trials = trials
        self._at_once = at_once
        self._cores = cores
        self._should_stop = should_stop
        self._interrupted = collections.deque(trials.interrupted())
        self._running: list[_Running] = []
        self._abandoned = threading.Event()
        self._failures_in_a_row = 0
        self.last_failure = ""

    def run(self) -> None:
        with concurrent.futures.ThreadPoolExecutor(self._at_once) as threads:
            try:
                while self._running or self._may_start():
                    while self._may_start():
                        self._start(threads)
                    time.sleep(_POLL_SECONDS)
                    for running in list(self._running):
                        self._watch(running)
            finally:
                self._abandoned.set()

    def _may_start(self) -> bool:
        if self._should_stop() or self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
            return False
        return len(self._running) < self._at_once and bool(self._interrupted or self._trials.left())

    def _start(self, threads: concurrent.futures.Executor) -> None:
        resumed = bool(self._interrupted)
        trial = self._interrupted.popleft() if resumed else self._trials.ask()
        jobs = self._space.jobs(trial.number, self._trials.sample(trial))
        pruned = threading.Event()
        if resumed and trial.should_prune():  # it was killed as it was being pruned
            pruned.set()

        def should_stop() -> bool:
            return pruned.is_set() or self._abandoned.is_set() or self._should_stop()

        variables = sharing.on_this_machine([jobs[0]] * self._at_once, self._at_once)[jobs[0].name]
        outcome = threads.submit(trial_runs.train, jobs, self._cores, should_stop, variables)
        progress = trial_runs.Progress(jobs[0], self._space.config.metric)
        self._running.append(_Running(trial, jobs, progress, self._trials.reported(trial), pruned, outcome))
        _show("resumed" if resumed else "started", trial)

    def _watch(self, running: _Running) -> None:
        ended = running.outcome.done()  # before the log is read, so that its last lines are reported
        values = running.progress.poll()
        for percentage in sorted(values.keys() - running.reported):
            running.trial.report(values[percentage], percentage)
            if running.trial.should_prune():
                running.pruned.set()
        if ended:
            self._running.remove(running)
            self._end(running, running.outcome.result())
            self._trials.write_results()

    def _end(self, running: _Running, outcome: Outcome) -> None:
        trial = running.trial
        metric = self._space.config.metric
        if outcome.state == FINISHED:
            try:
                value = trial_runs.final_value(running.jobs, metric)
            except RunError as error:
                self._fail(trial, str(error))
                return
            self._trials.tell(trial, State.COMPLETE, value)
            self._failures_in_a_row = 0
            _show(FINISHED, trial, f"{metric} {value:.4g}")
        elif running.pruned.is_set():
            self._trials.tell(trial, State.PRUNED)
            self._failures_in_a_row = 0
            _show("pruned", trial)
        elif outcome.state == STOPPED:
            _show(STOPPED, trial)
        else:
            self._fail(trial, outcome.detail)

    def _fail(self, trial: Trial, cause: str) -> None:
        if not cause.startswith(KILLED):  # a kill says nothing of its parameters, so the next command goes on with it
            self._trials.tell(trial, State.FAIL)
        self._failures_in_a_row += 1
        self.last_failure = cause
        _show(FAILED, trial, cause)


def run(space: Space, at_once: int, cores: int, should_stop: Callable[[], bool]) -> Outcome:
    """Runs what is left of the search, `at_once` trials at a time. It has failed if failures left it short."""
    with study.claim(space) as trials:
        search = _Search(space, trials, at_once, cores, should_stop)
        search.run()
        trials.write_results()
        print(summary(space, trials), flush=True)
        if not trials.left() and not trials.count(State.RUNNING):
            return Outcome(FINISHED)
    if search.last_failure and not should_stop():
        return Outcome(FAILED, f"failures left the search unfinished. The last: {search.last_failure}")
    return Outcome(STOPPED)
