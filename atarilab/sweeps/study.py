"""A search's Optuna study, kept in SQLite so that a kill at any instant leaves it whole."""

import contextlib
import csv
import io
import sqlite3
from collections.abc import Iterator
from typing import Any, TypeAlias

import filelock
import numpy as np
import tomli_w

from atarilab.errors import UsageError
from atarilab.storage import files
from atarilab.sweeps.space import Bounds, Space

try:
    import optuna
except ImportError:
    raise UsageError("a sweep with [ranges] needs Optuna: pip install optuna") from None

NAME = "atarilab"
FILE = "study.db"
BEST = "best.toml"
TRIALS = "trials.csv"

Trial: TypeAlias = optuna.Trial
State: TypeAlias = optuna.trial.TrialState


class Study:
    """The trials of a search. Each reports its metric by the percentage of total_steps."""

    def __init__(self, space: Space, storage: optuna.storages.BaseStorage) -> None:
        self._space = space
        self._storage = storage
        config = space.config
        median = optuna.pruners.MedianPruner(config.startup_trials, n_warmup_steps=round(100 * config.prune_after))
        self._study = optuna.create_study(
            storage=storage,
            study_name=NAME,
            direction=config.direction,
            pruner=median if config.prune else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )

    def require_same_search(self) -> None:
        """Refuses a file whose trials could not be compared with the earlier ones."""
        saved = self._study.user_attrs.get("definition", {})
        changed = {name for name, part in self._space.definition().items() if saved.get(name, part) != part}
        if not self.count(State.COMPLETE, State.PRUNED, State.RUNNING):
            changed -= {"metric", "settings"}  # they may be why every trial failed
        if changed:
            raise UsageError(
                f"{self._space.out} holds a search that differs in its {' and '.join(sorted(changed))}. "
                "Change that back, or choose another --out."
            )

    def keep_definition(self) -> None:
        """Saves what `require_same_search` compares with."""
        self._study.set_user_attr("definition", self._space.definition())

    def count(self, *states: State) -> int:
        """How many trials are in one of `states`."""
        return len(self._study.get_trials(deepcopy=False, states=states))

    def left(self) -> int:
        """How many trials are still to be started."""
        return max(0, self._space.config.trials - self.count(State.COMPLETE, State.PRUNED, State.RUNNING))

    def params(self) -> dict[int, dict[str, Any]]:
        """Each trial's parameters, by its number. A kill may have left one with only some, and that is left out."""
        trials = self._study.get_trials(deepcopy=False)
        return {trial.number: trial.params for trial in trials if trial.params.keys() == self._space.ranges.keys()}

    def interrupted(self) -> list[Trial]:
        """The trials that an earlier command started and did not end."""
        study_id = self._storage.get_study_id_from_name(NAME)
        running = self._study.get_trials(deepcopy=False, states=[State.RUNNING])
        ids = [self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number) for trial in running]
        return [Trial(self._study, trial_id) for trial_id in ids]

    def ask(self) -> Trial:
        """A new trial, for `sample`."""
        return self._study.ask()

    def sample(self, trial: Trial) -> dict[str, Any]:
        """The trial's parameters. Those that it has already are kept."""
        config = self._space.config
        # A seed for each trial: with one for the study, a resumed search would draw its first trials again.
        seed = int(np.random.SeedSequence([config.seed, trial.number]).generate_state(1)[0])
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=config.startup_trials, seed=seed)
        return {name: _suggest(trial, name, entry) for name, entry in self._space.ranges.items()}

    def reported(self, trial: Trial) -> set[int]:
        """The percentages at which the trial has reported."""
        return set(self._study.get_trials(deepcopy=False)[trial.number].intermediate_values)

    def tell(self, trial: Trial, state: State, value: float | None = None) -> None:
        """Ends a trial."""
        self._study.tell(trial, value, state)

    def best(self) -> optuna.trial.FrozenTrial | None:
        """The best of the complete trials, if there is one."""
        return self._study.best_trial if self.count(State.COMPLETE) else None

    def write_results(self) -> None:
        """The table of trials, and the settings that all runs of the best one share."""
        table = io.StringIO()
        rows = csv.writer(table)
        rows.writerow(["trial", "state", "value", *self._space.ranges])
        for trial in self._study.get_trials(deepcopy=False):
            rows.writerow(
                [trial.number, trial.state.name.lower(), trial.value, *map(trial.params.get, self._space.ranges)]
            )
        with files.replacing(self._space.out / TRIALS) as file:
            file.write(table.getvalue().encode())
        best = self.best()
        if best:
            first, *others = (job.settings for job in self._space.jobs(best.number, best.params))
            shared = {name: value for name, value in first.items() if all(run.get(name) == value for run in others)}
            with files.replacing(self._space.out / BEST) as file:
                tomli_w.dump(shared, file)


def _suggest(trial: Trial, name: str, entry: Bounds | list[Any]) -> Any:
    if not isinstance(entry, Bounds):
        return trial.suggest_categorical(name, entry)
    if isinstance(entry.low, int):
        return trial.suggest_int(name, entry.low, int(entry.high), log=entry.log)
    return trial.suggest_float(name, entry.low, entry.high, log=entry.log)


@contextlib.contextmanager
def reading(space: Space) -> Iterator[Study]:
    """The study in the search's folder, or an empty one in memory. Another process may be running it."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if (space.out / FILE).exists():
        with _opened(space) as study:
            yield study
    else:
        yield Study(space, optuna.storages.InMemoryStorage())


@contextlib.contextmanager
def claim(space: Space) -> Iterator[Study]:
    """Makes or reopens the study for this process alone, so a trial that is marked as running was interrupted."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    lock = filelock.FileLock(space.out / ".lock")
    with files.writing_for_user(space.out / FILE):
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(
                f"another process is searching in {space.out}. Stop it, or choose another --out."
            ) from None
    try:
        with _opened(space) as study:
            study.keep_definition()
            yield study
    finally:
        lock.release()


@contextlib.contextmanager
def _opened(space: Space) -> Iterator[Study]:
    path = space.out.resolve() / FILE
    try:
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.DatabaseError as error:
        raise UsageError(f"cannot read {path}: {error}. Restore it, or choose another --out.") from None
    # The path stays out of the URL, where a ? or a % would mean something else.
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": lambda: sqlite3.connect(path)})
    try:
        study = Study(space, storage)
        study.require_same_search()
        yield study
    finally:
        storage.remove_session()
        storage.engine.dispose()
