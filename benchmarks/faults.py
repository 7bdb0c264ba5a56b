"""Kills trainers at random instants, and checks that the same command then finishes the same run."""

import csv
import dataclasses
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import torch
import tyro

from atarilab.runs import checkpoints
from benchmarks import measure

COMMON = "--device cpu --threads 1 --checkpoint-minutes 0.004 --max-episode-steps 50 --encoder tiny --frame-size 42"
RND = "train_rnd.py --config smoke --env-processes 2 --bonus-encoder tiny"
DQN = (
    "train_dqn.py --config smoke --env-processes 2 --num-envs 2 --eval-steps 1000 --replay-size 600 --sticky-prob 0.25"
)
CASES = {
    # name: command, and the steps that its run takes for each kill
    "RND, GRU": (f"{RND} --policy gru", 400),
    "NovelD": (f"{RND} --bonus noveld", 400),
    "Rainbow": (DQN, 200),
    "OPIQ": (f"{DQN} --bonus cells --optimism-action 0.1 --optimism-bootstrap 0.01 --monte-carlo 0.01", 200),
    "A3C": ("train_a3c.py --config smoke --eval-steps 0", 700),
}


@dataclasses.dataclass
class Trial:
    """One trainer's command, in one folder."""

    command: list[str]
    folder: Path

    def start(self) -> psutil.Popen:
        with (self.folder.parent / "output").open("w") as output:
            arguments = [*self.command, "--run-dir", str(self.folder)]
            return psutil.Popen(arguments, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)

    def output(self) -> str:
        return (self.folder.parent / "output").read_text()

    def finish(self) -> None:
        if self.start().wait():
            raise SystemExit(f"{' '.join(self.command)} failed:\n{self.output()}")

    def kill(self, chance: random.Random) -> str | None:
        """Starts the command and kills it. Returns how, or None if it finished first."""
        process = self.start()
        begun = time.time()
        number = chance.choice([signal.SIGKILL, signal.SIGTERM])
        moment = chance.choice(["start", "save", "any", "any"])
        while process.poll() is None and ("Run folder" if moment == "start" else "training ") not in self.output():
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.1 if moment == "start" else 0.5))
        try:
            family = process.children(recursive=True)
            while moment == "save" and process.poll() is None and not self._saving_since(begun):
                time.sleep(0.0002)
            if process.poll() is None:
                (os.killpg if chance.random() < 0.5 else os.kill)(process.pid, number)
        except (psutil.Error, ProcessLookupError):
            family = []
        status = process.wait(30)
        if "Finished at" in self.output() or "already finished" in self.output():
            return None
        if status != (0 if number == signal.SIGTERM else -number) or "Traceback" in self.output():
            raise SystemExit(f"status {status} after {number.name}:\n{self.output()}")
        require_ended(family)
        return f"{number.name} in mid-save" if moment == "save" else number.name

    def _saving_since(self, begun: float) -> bool:
        try:
            return any(file.stat().st_mtime > begun for file in (self.folder / "checkpoints").rglob("*.tmp"))
        except FileNotFoundError:
            return False

    def result(self) -> tuple[dict[str, Any], list[list[str]]]:
        """The last checkpoint's networks, and episodes.csv without its clock."""
        checkpoint = checkpoints.locate(self.folder)[0]
        with (self.folder / "episodes.csv").open() as file:
            games = [[step, *rest] for step, _, *rest in csv.reader(file)]
        weights = {f"{part}.{name}": v for part in checkpoint.init_kwargs for name, v in checkpoint.parts[part].items()}
        return {name: value.numpy().tobytes() for name, value in weights.items() if torch.is_tensor(value)}, games


def require_ended(family: list[psutil.Process]) -> None:
    """Waits briefly for the workers of a killed trainer."""

    def alive(process: psutil.Process) -> bool:
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    patience = time.monotonic() + 20
    while any(map(alive, family)):
        if time.monotonic() > patience:
            raise SystemExit(f"processes were left behind: {list(filter(alive, family))}")
        time.sleep(0.02)


def run_case(name: str, kills: int, scratch: Path, chance: random.Random) -> Counter[str]:
    """Runs and kills until `kills` have landed, in as many runs as that takes. Any difference ends the program."""
    script, *flags = f"{CASES[name][0]} {COMMON} --total-steps {CASES[name][1] * (kills + 1)}".split()
    command = [sys.executable, str(measure.ROOT / script), *flags]
    unbroken = Trial(command, scratch / name)
    shared_memory = set(Path("/dev/shm").glob("*"))
    exact = name != "A3C"
    if exact:
        unbroken.finish()
    landed: Counter[str] = Counter()
    while landed.total() < kills:
        trial = Trial(command, Path(tempfile.mkdtemp(dir=scratch)))
        while landed.total() < kills:
            how = trial.kill(chance)
            if not how:
                break
            landed[how] += 1
        trial.finish()
        if "inished" not in trial.output() or (exact and trial.result() != unbroken.result()):
            raise SystemExit(f"{name}: the killed run differs from the unbroken one, or did not finish.")
    left = set(Path("/dev/shm").glob("*")) - shared_memory
    if left:
        raise SystemExit(f"shared memory was left behind: {left}")
    return landed


def main(exact_kills: int = 50, a3c_kills: int = 20, seed: int = 0) -> None:
    """Each kill is SIGKILL or SIGTERM, to the process or its group: at the start, in mid-save, or at any instant.

    Args:
        exact_kills: Kills across RND and DQN, whose runs must end with the weights and games of unbroken ones.
        a3c_kills: Kills of A3C, whose runs must finish.
        seed: Chooses the signals and the instants.
    """
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        for index, name in enumerate(CASES):
            kills = a3c_kills if name == "A3C" else len(range(index, exact_kills, len(CASES) - 1))
            landed = run_case(name, kills, Path(scratch), chance)
            verdict = "finished" if name == "A3C" else "identical"
            print(
                f"{name:<10}{verdict} after", ", ".join(f"{n} {how}" for how, n in sorted(landed.items())), flush=True
            )
    print("No process or shared memory was left.")


if __name__ == "__main__":
    tyro.cli(main)
