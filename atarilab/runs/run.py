"""A run in progress: what a training loop calls to log, save and know when to stop."""

import contextlib
import math
import shlex
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch import nn

from atarilab import launcher
from atarilab.environments.games import Game, atari_game
from atarilab.errors import RunError, UsageError, note, say
from atarilab.kernels import switch
from atarilab.learning import devices, means
from atarilab.learning.ranks import SOLO, Ranks
from atarilab.logs import progress, pyramid, tracker, visits, writer
from atarilab.logs.scoreboard import SCORE_WINDOW, Scoreboard
from atarilab.runs import announcements, caller, checkpoints, folder, saving, sources
from atarilab.runs.config import RunConfig, imports_code, privileges
from atarilab.storage import files
from atarilab.system import signals
from atarilab.system.contention import Contention

_LONG_ITERATION = 5.0  # seconds
_VISIT_MAP_SECONDS = 30.0
_VITAL_METRICS = ("loss/total", "optimiser/grad_norm")


class Stopped(BaseException):
    """Ends a run's block early, while its state is whole. The run is saved as usual."""


class Run:
    """Owns the run folder. Entering it restores `parts` if the folder holds a checkpoint.

    `parts` is everything stateful, by name. Those named in `init_kwargs` are the networks, the agent's first:
    they alone go into the best checkpoint, and they alone are taken from `--init-from`.
    """

    def __init__(
        self,
        algorithm: str,
        config: RunConfig,
        run_dir: Path | None,
        parts: Mapping[str, checkpoints.Stateful],
        init_kwargs: dict[str, dict[str, Any]],
        device_name: str,
        ranks: Ranks = SOLO,
    ) -> None:
        self.algorithm = algorithm
        self.config = config
        self.init_kwargs = init_kwargs
        self.ranks = ranks
        self.parts = {**parts, "run": self}
        self.step = 0
        self.scoreboard = Scoreboard()
        self.visit_map = visits.VisitMap()
        self._saver = saving.Saver(algorithm, config, self.parts, init_kwargs)
        self._requested_dir = run_dir
        self._device_name = device_name
        self._best = -math.inf
        self._logged_step = 0
        self._games_at_last_point = 0
        self._evaluation: dict[str, float] = {}
        self._evaluation_note = ""
        self._activity = ""
        self._shown_at = 0.0
        self._saved_at = 0.0
        self._seconds = 0.0
        self._all_ranks_active = True
        self._left_out: set[str] = set()
        self._contention: Contention | None = None
        self._visit_map_at = -math.inf
        self._mapped_games = 0
        self._log_sizes: dict[str, int] | None = None
        self._stop = signals.StopRequest()
        self._caller = caller.attach(self)
        self._crashed = False
        self._bar: progress.Progress | None = None
        self._iteration_seconds = math.inf
        self._fallback: checkpoints.Checkpoint | None = None

    def __enter__(self) -> Self:
        if self.config.wandb:
            tracker.require()
        if self.config.init_from and not (self._requested_dir and checkpoints.present(self._requested_dir)):
            self._saver.load_weights(files.expand(self.config.init_from))
        for name in self.init_kwargs:  # one that cannot be saved is refused before a folder is made
            self.parts[name].state_dict()
        with contextlib.ExitStack() as stack:
            pads_frames = announcements.pads_frames(self._networks)
            claim = folder.claim(self._requested_dir, self.algorithm, self.config, self._device_name, pads_frames)
            self.dir = stack.enter_context(claim)
            resumed = self._saver.open(self.dir)
            self.step = resumed.step if resumed else 0
            folder.save_config(self.dir, self.config)
            self._choose_kernels(stack)
            if self.ranks.world_size > 1:
                states = resumed.parts if resumed else {n: self.parts[n].state_dict() for n in self.init_kwargs}
                self.ranks.broadcast((self.dir, self.config.values(), self.step, checkpoints.copy_on_host(states)))
            stack.enter_context(self._stop)
            self.logs = writer.Logs(self.dir, self._logged_step, self._log_sizes, checkpoint_step=self.step)
            stack.callback(self.logs.close)
            if self.config.wandb:
                self._start_tracker(stack)
            now = time.monotonic()
            self._origin = now - self._seconds
            self._last_point = (self.step, now)
            self._saved_at = now
            self._mapped_games = self.scoreboard.games
            self.deadline = now + 60 * self.config.max_minutes if self.config.max_minutes else math.inf
            if not resumed:
                self.save()
            if self.finished:
                sources.note_changes(self.dir, self._saver.source_files())
            else:
                folder.adopt(self.dir, self._saver.script)
                sources.keep(self.dir, self.step, self._saver.source_files())
            self._agree()
            self._stack = stack.pop_all()
        self._was_finished = self.finished
        continuing = f" (continuing from step {self.step:,})" if resumed and not self.finished else ""
        say(f"Run folder  {self.dir}{continuing}")
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, _: object) -> bool:
        if isinstance(error, Stopped):
            error = None
        self._crashed = error is not None and not isinstance(error, signals.Abandoned)
        with self._stack:
            if isinstance(error, FloatingPointError):
                raise self._diverged(str(error)) from None
            if self._fallback and isinstance(error, signals.Abandoned | RunError):
                self._saver.write_latest(self._fallback)
            if error is not None and not isinstance(error, signals.Abandoned):
                return False  # the state may be half updated, so the last checkpoint stands
            needs_saving = error is None and not self.ranks.broadcast(self._was_finished)
            if needs_saving:
                try:
                    self.save()
                except FloatingPointError as cause:
                    raise self._diverged(str(cause)) from None
        path = shlex.quote(f"./{self.dir}" if str(self.dir).startswith("-") else str(self.dir))
        runs_code = bool(imports_code(self.config.values()))
        to_resume = f"{path} --allow-import" if runs_code else path
        to_watch = f"{path} --allow-import" if runs_code or self._saver.has_own_agent else path
        if self._was_finished:
            say(f"This run has already finished, at step {self.step:,}. Raise --total-steps to go on.")
        elif self.finished:
            say(f"Finished at step {self.step:,}. Watch it: {launcher.spell('enjoy')} {to_watch}")
        else:
            say(f"Saved at step {self.step:,}. Go on: {self._saver.script.command} --resume {to_resume}")
        return True

    @property
    def seconds(self) -> float:
        """Training time, summed over resumes."""
        return time.monotonic() - self._origin

    @property
    def finished(self) -> bool:
        """Whether the step budget is spent, and the last point logged."""
        return self._logged_step >= self.config.total_steps

    @property
    def owes_log_point(self) -> bool:
        """Whether steps have been taken since the last one."""
        return self.step > self._logged_step

    @property
    def steps_left(self) -> int:
        """Of the step budget."""
        return max(0, self.config.total_steps - self.step)

    @property
    def told_to_stop(self) -> bool:
        """Whether a stop signal has come, or the Python code that started the run has asked for a stop."""
        return self._stop.received or self._caller.wants_stop

    @property
    def active(self) -> bool:
        """False once the run has finished, been told to stop, or used up `max_minutes`.

        Under torchrun it changes in `save_if_due` only, on all ranks at once.
        """
        return self._all_ranks_active if self.ranks.world_size > 1 else self._wants_to_go_on

    @property
    def _networks(self) -> dict[str, nn.Module]:
        candidates = {name: self.parts[name] for name in self.init_kwargs}
        return {name: part for name, part in candidates.items() if isinstance(part, nn.Module)}

    @property
    def _wants_to_go_on(self) -> bool:
        return not (self.finished or self.told_to_stop or time.monotonic() >= self.deadline)

    def announce(self, protocol: str, memory: str = "") -> None:
        """Says what is about to run."""
        if self.finished:
            return
        lines = {
            "Protocol": protocol,
            "Device": self._device_name,
            "Kernels": announcements.kernels(self._networks, getattr(self.config, "cuda_graph", False)),
            "Memory": memory,
            "Training": privileges(self.config.values()),
        }
        say("\n".join(f"{title:<12}{text}" for title, text in lines.items() if text))
        if not self._saver.script.stock:
            announcements.note_graphs_in_own_code(self._networks, getattr(self.config, "cuda_graph", False))
        if getattr(self.config, "bf16", False):
            announcements.note_slow_bfloat16(self._networks)
        announcements.note_unread_pixels(self._networks, can_pad=hasattr(self.config, "pad_frames"))

    def phase(self, label: str, total: int, left: int) -> Iterator[int]:
        """Counts out the last `left` of `total` steps of every environment that come before training.

        It shows progress, saves when that is due, and ends early if the run is stopped.
        """
        if not left:
            return
        num_envs = self.config.side_by_side
        silent = self.ranks.rank > 0
        with progress.Progress(label, total * num_envs, (total - left) * num_envs, silent=silent) as bar:
            for done in range(total - left, total):
                if not self.active:
                    return
                yield done
                bar.update((done + 1) * num_envs)
                self.save_if_due()

    def start_training(self) -> None:
        """Opens the progress bar. Steps/s is measured from here."""
        bar = progress.Progress("training", self.config.total_steps, self.step, self.deadline)
        self._bar = self._stack.enter_context(bar) if self.active else None
        self._contention = Contention()
        self._last_point = (self.step, time.monotonic())

    def due(self, *periods: int) -> bool:
        """Whether the run's end, or a multiple of one of `periods` (0: never), lies after the last log point."""
        step = self.step
        logged = self._logged_step
        at_end = logged < self.config.total_steps <= step
        return any(period and (at_end or step // period > logged // period) for period in periods)

    def next_multiple(self, period: int) -> int:
        """The step at which `due(period)` turns true, or else the run ends."""
        total = self.config.total_steps
        return min(total, (self._logged_step // period + 1) * period) if period else total

    @contextlib.contextmanager
    def paused(self, label: str) -> Iterator[None]:
        """For work that is not training: it counts in neither `seconds` nor steps/s."""
        start = time.monotonic()
        self._show(label)
        yield
        pause = time.monotonic() - start
        self._origin += pause
        self._last_point = (self._last_point[0], self._last_point[1] + pause)

    @contextlib.contextmanager
    def iteration(self) -> Iterator[None]:
        """For work in the middle of which the state is not whole. A stop need not wait for a long one to end.

        The state is copied first, and a signal then ends the run's block and saves the copy.
        """
        long = self.ranks.broadcast(self._iteration_seconds > _LONG_ITERATION)
        if long:
            self._fallback = checkpoints.copy_on_host(self._take())
        start = time.monotonic()
        with contextlib.ExitStack() as stack:
            if long and self.ranks.world_size > 1:  # a rank that left alone would keep the others waiting
                stack.enter_context(self.ranks.abandoning_together(lambda: self.told_to_stop))
            elif long:
                stack.enter_context(self._stop.abandoning())
            yield
        self._iteration_seconds = time.monotonic() - start
        self._fallback = None

    def advance(self, steps: int, games: Sequence[Game] = (), activity: str = "") -> None:
        """Counts `steps` more steps, in which `games` ended. The progress bar names the `activity`."""
        self.step += steps
        self._activity = activity
        if games:
            self.add_games((self.step, game) for game in games)
        if time.monotonic() - self._shown_at > 1:
            self._show()

    def add_evaluation(self, games: Sequence[Game]) -> None:
        """Records an evaluation, whose metrics go into the next log point, and keeps the networks if it is the best."""
        self.logs.write_games(((self.step, game) for game in games), self.seconds, writer.EVALUATIONS)
        scores = [game.score for game in games]
        self._evaluation = {"eval/mean": statistics.fmean(scores), "eval/min": min(scores), "eval/max": max(scores)}
        self._evaluation_note = f"  eval {self._evaluation['eval/mean']:,.1f}"
        self.save_if_best(self._evaluation["eval/mean"])

    def add_games(self, games: Iterable[tuple[int, Game]]) -> None:
        """Records finished games, each with the step at which it ended."""
        games = list(games)
        self.logs.write_games(games, self.seconds)
        for step, game in games:
            self.scoreboard.add(game)
            self.visit_map.add(step, game, self.config.side_by_side)

    def log(self, metrics: Mapping[str, means.Metric]) -> None:
        """Writes a log point at the current step. A batch of numbers is logged as its mean.

        A loss, gradient or weight that is not finite ends the run. Any other such metric is left out, with a note.
        In a run without evaluations, the mean training score picks the best checkpoint.
        """
        values = self._finite(metrics) | self._evaluation
        now = time.monotonic()
        speed = (self.step - self._last_point[0]) / max(now - self._last_point[1], 1e-9)
        self._last_point = (self.step, now)
        scores = self.scoreboard.metrics() | self.visit_map.metrics()
        point = {"steps_per_s": round(speed, 1), **scores, **values}
        self.logs.write_point(self.step, self.seconds, point)
        self._logged_step = self.step
        self._evaluation = {}
        if self.scoreboard.games > self._games_at_last_point and not getattr(self.config, "eval_steps", 0):
            self.save_if_best(scores["score/mean"], provisional=self.scoreboard.games < SCORE_WINDOW)
        self._games_at_last_point = self.scoreboard.games
        if now - self._visit_map_at > _VISIT_MAP_SECONDS:
            self._write_visit_map()
        if self._contention:
            said = announcements.note_if_cores_are_shared(self._contention)
            self._contention = None if said else self._contention
        self._show()
        self._caller.show({"step": self.step, "seconds": self.seconds, **point})

    def save_if_best(self, score: float, provisional: bool = False) -> None:
        """Keeps the networks if `score` is the highest so far. Any later score replaces a provisional one."""
        if score > self._best:
            self._best = -math.inf if provisional else score
            self._saver.write_best(self.step)

    def save_if_due(self) -> None:
        """Saves if `checkpoint_minutes` have passed since the last save. Call it whenever the state is whole."""
        self._agree()
        due = self.active and time.monotonic() - self._saved_at >= 60 * self.config.checkpoint_minutes
        due = self.ranks.broadcast(due)
        if due:
            self.save()

    def save(self) -> None:
        """Writes the latest checkpoint, keeping the one before it."""
        picture = pyramid.draw(self.visit_map) if self.scoreboard.games > self._mapped_games else None
        if picture:
            self.logs.write_image("maps/pyramid", picture, self.step)
        self._mapped_games = self.scoreboard.games
        self._saver.write_latest(self._take())
        if self.logs.tracker:
            self.logs.tracker.note_checkpoint(self.step, self._seconds, self.finished)
        self._write_visit_map()
        self._saved_at = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {
            "seconds": self._seconds,
            "best": self._best,
            "log_sizes": self._log_sizes,
            "last_point": [self._logged_step, self._games_at_last_point],
            "scoreboard": self.scoreboard.state_dict(),
            "atlas": self.visit_map.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seconds = state["seconds"]
        self._best = state["best"]
        self._log_sizes = state["log_sizes"]
        self._logged_step, self._games_at_last_point = state["last_point"]
        self.scoreboard.load_state_dict(state["scoreboard"])
        self.visit_map.load_state_dict(state["atlas"])

    def _choose_kernels(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(switch.fast_kernels(self.config.fast_kernels))
        if self.config.deterministic:
            stack.enter_context(devices.deterministic())

    def _start_tracker(self, stack: contextlib.ExitStack) -> None:
        started = tracker.Tracker(
            self.dir,
            config={"algorithm": self.algorithm, "script": self._saver.script.label, **self.config.values()},
            seconds=self._seconds,
            video_minutes=self.config.wandb_video_minutes,
            told_to_stop=lambda: self.told_to_stop,
        )
        stack.callback(lambda: started.close(self._crashed))
        self.logs.tracker = started

    def _agree(self) -> None:
        if self.ranks.world_size > 1:
            self._all_ranks_active = self.ranks.all(self._wants_to_go_on)

    def _finite(self, metrics: Mapping[str, means.Metric]) -> dict[str, float]:
        for name in metrics.keys() & {"step", "seconds"}:
            raise UsageError(f"a metric cannot be called {name!r}, which the logs use. Call it mine/{name}, say.")
        averaged = {name: means.mean_of(value) for name, value in metrics.items()}
        values = {name: float(mean) for name, mean in averaged.items() if mean is not None}
        broken = [name for name, value in values.items() if not math.isfinite(value)]
        for name in broken:
            if name in _VITAL_METRICS:
                raise self._diverged(f"{name} is {values[name]}")
        if broken:
            try:
                self._saver.require_finite()
            except FloatingPointError as cause:
                raise self._diverged(str(cause)) from None
        for name in broken:
            if name not in self._left_out:
                note(f"{name} is {values[name]} at step {self.step:,}. It is left out of the logs wherever it is.")
                self._left_out.add(name)
            del values[name]
        return values

    def _show(self, activity: str = "") -> None:
        self._shown_at = time.monotonic()
        if self._bar is not None:
            scores = self.scoreboard.metrics()
            status = f"score {scores['score/mean']:,.1f}" if scores else "score -"
            status += f"  rooms {scores['rooms/total']}" if "rooms/total" in scores else ""
            self._bar.update(self.step, f"{status}{self._evaluation_note}  {activity or self._activity}")

    def _diverged(self, cause: str) -> RunError:
        advice = "Start again, or from it with --init-from, with a lower --lr or with --max-grad-norm."
        if not atari_game(self.config.env):
            advice = f"Check that the rewards and observations of {self.config.env} are finite. If so: {advice}"
        kept = f"The last good checkpoint is kept in {self.dir}"
        return RunError(f"training diverged at step {self.step:,}: {cause}. {kept}.\n{advice}")

    def _take(self) -> checkpoints.Checkpoint:
        self._log_sizes = self.logs.sync()
        self._seconds = self.seconds
        return self._saver.take(self.step, self.parts)

    def _write_visit_map(self) -> None:
        if self.visit_map.first_visits:
            self.visit_map.write(self.dir)
            self._visit_map_at = time.monotonic()
