"""One run of a sweep, in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from atarilab import launcher
from atarilab.config import presets
from atarilab.system import processes

FINISHED = "finished"
STOPPED = "stopped"
FAILED = "failed"
PACKAGE_PARENT = str(Path(launcher.__file__).resolve().parent.parent)


class Outcome(NamedTuple):
    """How a job ended."""

    state: str
    detail: str = ""


class Job(NamedTuple):
    """Its run folder is `out / name`. Its settings and its output lie beside that."""

    name: str
    command: str
    settings: dict[str, Any]
    out: Path
    cwd: Path

    def file(self, ending: str) -> Path:
        """`out / name` with `ending`."""
        return self.out / f"{self.name}{ending}"

    @property
    def receipt(self) -> str:
        """What its .done file holds. Changed settings, such as a higher total_steps, no longer match."""
        return json.dumps([self.command, self.settings], sort_keys=True, default=str)

    def is_done(self) -> bool:
        """Whether it has finished, as it is now defined."""
        done = self.file(".done")
        return done.exists() and done.read_text(encoding="utf-8") == self.receipt and self._spent_budget()

    def run(self, cores: int, should_stop: Callable[[], bool] = lambda: False) -> Outcome:
        """Trains, or continues, on `cores` cores. `should_stop` or an interrupt makes it save and end."""
        self.out.mkdir(parents=True, exist_ok=True)
        settings = {"threads": cores, "env_processes": cores} | self.settings
        self.file(".toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
        arguments = [self.command, "--config", str(self.file(".toml")), "--run-dir", str(self.file(""))]
        path = os.pathsep.join(filter(None, [PACKAGE_PARENT, os.environ.get("PYTHONPATH")]))
        with self.file(".log").open("ab") as log:
            start = log.tell()
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as job; job.train()", *arguments],
                cwd=self.cwd,
                env=os.environ | {"PYTHONPATH": path},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # it gets one signal, from here, and not a second from the terminal
            )
        interrupted = True
        try:
            while not _ended(process) and not should_stop():
                pass
            interrupted = process.returncode is None
        finally:
            process.terminate()
            process.wait()
        if process.returncode == 0 and self._spent_budget():
            self.file(".done").write_text(self.receipt, encoding="utf-8")
            return Outcome(FINISHED)
        if process.returncode == 0 or interrupted:
            return Outcome(STOPPED)
        said = self.file(".log").read_bytes()[start:].decode(errors="replace").strip().splitlines()
        cause = next((line for line in reversed(said) if line.startswith("error: ")), said[-1] if said else "")
        return Outcome(FAILED, f"{cause if process.returncode > 0 else 'killed'} (see {self.file('.log')})")

    def _spent_budget(self) -> bool:
        log = self.file("") / "metrics.jsonl"
        points = log.read_bytes().splitlines() if log.exists() else []
        budget = points and presets.read_toml(self.file("") / "config.toml")["total_steps"]
        return bool(points) and json.loads(points[-1])["step"] >= budget


def _ended(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(0.2)
    except subprocess.TimeoutExpired:
        return False
    return True


def train() -> None:
    """The job's process. If the sweep is killed, it saves and ends rather than run on unseen."""
    processes.when_parent_dies("SIGTERM")
    launcher.main()
