"""This checkout's trainers beside another's, such as the one from before your edit: training steps/s on the CPU.

A shared host's speed drifts by more than most edits change it. So the two runs take short turns, and drift hits both.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tyro

from atarilab.errors import UsageError, exit_status
from atarilab.logs import reading
from benchmarks import a3c, dqn, measure, rnd

TURN_SECONDS = 0.25
POLLS_PER_TURN = 5
DER_FLAGS = "--log-steps 400 --eval-steps 0 --learning-starts 300 --total-steps 1200"
COMMANDS = {
    # Each is timed from its first log point to its last.
    "rnd": f"train_rnd.py {rnd.FLAGS} --total-steps {rnd.BATCH * (1 + rnd.UPDATES)}",
    "dqn": f"train_dqn.py --config dqn {dqn.FLAGS} --total-steps {dqn.UNTIMED_STEPS + dqn.STEPS}",
    "rainbow": f"train_dqn.py --config rainbow {dqn.FLAGS} --total-steps {dqn.UNTIMED_STEPS + dqn.STEPS}",
    "der": f"train_dqn.py --config der {DER_FLAGS}",
    "der-n20": f"train_dqn.py --config der-n20 {DER_FLAGS}",
    "a3c": f"train_a3c.py {a3c.FLAGS} --workers 2 --total-steps {a3c.UNTIMED_STEPS + a3c.STEPS}",
}


class Contestant:
    """A run that is suspended outside its turns, with a clock that counts only those."""

    def __init__(self, checkout: Path, command: str, run_dir: Path) -> None:
        self._metrics = run_dir / reading.METRICS
        self._output = run_dir.with_suffix(".txt")
        self._seconds = 0.0
        self._seconds_at: dict[int, float] = {}  # by step
        with self._output.open("w") as output:
            arguments = [sys.executable, *command.split(), "--device", "cpu", "--run-dir", str(run_dir)]
            self.process = psutil.Popen(arguments, cwd=checkout, stdout=output, stderr=subprocess.STDOUT)
        self.process.suspend()

    @property
    def is_warm(self) -> bool:
        return bool(self._seconds_at)

    @property
    def has_ended(self) -> bool:
        if self.process.poll():
            raise SystemExit(f"{' '.join(self.process.args)} failed:\n{self._output.read_text()}")
        return self.process.returncode == 0

    @property
    def steps_per_s(self) -> float:
        first = min(self._seconds_at)
        last = max(self._seconds_at)
        return (last - first) / (self._seconds_at[last] - self._seconds_at[first])

    def take_turn(self) -> None:
        self.tell_all("resume")
        start = time.perf_counter()
        for _ in range(POLLS_PER_TURN):
            time.sleep(TURN_SECONDS / POLLS_PER_TURN)
            point = reading.last_point(self._metrics)
            if point:
                self._seconds_at.setdefault(point["step"], self._seconds + time.perf_counter() - start)
        self.tell_all("suspend")
        self._seconds += time.perf_counter() - start

    def tell_all(self, method: str) -> None:
        """Suspends, resumes or kills the trainer and its workers."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (self.process, *self.process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, method)()


def race(entries: list[tuple[Path, str]]) -> list[float]:
    """The steps/s of each command in its checkout."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        contestants = []
        for index, (checkout, command) in enumerate(entries):
            contestant = Contestant(checkout, command, Path(folder, str(index)))
            stack.callback(contestant.tell_all, "kill")
            contestants.append(contestant)
        for contestant in contestants:
            while not (contestant.is_warm or contestant.has_ended):
                contestant.take_turn()
        running = contestants
        while running:
            for contestant in running:
                contestant.take_turn()
            running = [contestant for contestant in running if not contestant.has_ended]
        return [contestant.steps_per_s for contestant in contestants]


def main(other: tyro.conf.Positional[Path], only: tuple[str, ...] = tuple(COMMANDS), flags_here: str = "") -> None:
    """Runs the commands of the rnd, dqn and a3c benchmarks in both checkouts, and two data-efficient Rainbows.

    Each checkout reads its own presets. The der of release 0.1.0 is a larger network, and its der-n20 the same one.

    Args:
        other: The folder of the other checkout.
        only: Any of rnd, dqn, rainbow, der, der-n20 and a3c.
        flags_here: Added to the commands in this checkout alone, as in --flags-here=--bf16.
    """
    if not (other / "train_rnd.py").is_file():
        raise UsageError(f"{other} is no checkout of atarilab. Make one: git worktree add FOLDER COMMIT")
    for name in set(only) - COMMANDS.keys():
        raise UsageError(f"--only {name} is no benchmark. They are {', '.join(COMMANDS)}.")
    measure.print_machine()
    for name in only:
        theirs, ours = race([(other, COMMANDS[name]), (measure.ROOT, f"{COMMANDS[name]} {flags_here}")])
        print(f"{name:<10}{theirs:>8,.1f} steps/s there{ours:>10,.1f} here ({ours / theirs:.2f}x)", flush=True)


if __name__ == "__main__":
    with exit_status():
        tyro.cli(main)
