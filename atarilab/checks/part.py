"""Running a part of the check in its own process, where a crash, a hang or a broken GPU context harms no other."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from atarilab import launcher
from atarilab.checks.outcomes import Outcome
from atarilab.sweeps import job

PARTS = (
    *(f"agreement-{trainer}" for trainer in ("rnd", "dqn", "a3c")),
    "agreement-graphs",
    *(f"resume-{trainer}" for trainer in ("rnd", "dqn", "a3c", "route")),
    *(f"speed-{trainer}" for trainer in ("rnd", "dqn", "a3c")),
)
PATIENCE = 240.0  # seconds
_CODE = "from atarilab.checks import part; part.serve()"


def _outcomes(part: str, device_name: str, seconds: float) -> Iterator[Outcome]:
    kind, trainer = part.split("-")
    if kind == "speed":
        launcher.load(f"train-{trainer}")  # it sets how long torch's threads spin
    utils = launcher.load("utils")  # before torch
    from atarilab.checks import agreement, replays, resuming, speeds

    utils.set_up_threads()
    device = utils.pick_device(device_name)
    if trainer == "graphs":
        return replays.check(device)
    if kind == "speed":
        return speeds.check(trainer, device, seconds)
    return {"agreement": agreement, "resume": resuming}[kind].check(trainer, device)


def serve() -> None:
    """The process's life. Each outcome is written as it is found, so that a later crash loses none."""
    part, device_name, seconds, file = sys.argv[1:]
    with Path(file).open("a", buffering=1) as lines:
        for outcome in _outcomes(part, device_name, float(seconds)):
            print(json.dumps(dataclasses.asdict(outcome)), file=lines)


def run(part: str, device_name: str, seconds: float) -> list[Outcome]:
    """All that the part finds. If its process fails, that is one more outcome."""
    environment = os.environ | {"PYTHONPATH": job.python_path()}
    with tempfile.TemporaryDirectory() as folder:
        found = Path(folder, "outcomes")
        found.touch()
        log = Path(folder, "log")
        command = [sys.executable, "-c", _CODE, part, device_name, str(seconds), str(found)]
        patience = PATIENCE + 4 * seconds
        try:
            with log.open("wb") as output:
                status = subprocess.run(
                    command, cwd=folder, env=environment, stdout=output, stderr=output, timeout=patience
                ).returncode
            fault = f"it ended with status {status}" if status else ""
        except subprocess.TimeoutExpired:
            fault = f"it did not end within {patience:.0f} seconds"
        outcomes = [Outcome(**json.loads(line)) for line in found.read_text().splitlines()]
        said = log.read_text(errors="replace").strip()
    fallback = next((line for line in said.splitlines() if "runs without a CUDA graph" in line), None)
    if fallback:
        outcomes.append(Outcome(f"{part}, CUDA graphs", False, fallback.removeprefix("Note").strip()))
    if fault:
        last_line = said.rpartition("\n")[2][:300]
        outcomes.append(Outcome(part, False, f"{fault}. {last_line}"))
    return [outcome if outcome.ok else _with_log(outcome, said) for outcome in outcomes]


def _with_log(outcome: Outcome, said: str) -> Outcome:
    return dataclasses.replace(outcome, measured=outcome.measured | {"log": said[-4000:]})
