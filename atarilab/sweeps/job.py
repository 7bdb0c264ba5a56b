"""One run of a sweep, in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from atarilab import launcher
from atarilab.config import presets
from atarilab.errors import RunError, UsageError
from atarilab.system import machine, processes

FINISHED = "finished"
STOPPED = "stopped"
FAILED = "failed"
KILLED = "killed"
"""How the detail of a failure starts if a signal ended the process."""
PACKAGE_PARENT = str(Path(launcher.__file__).resolve().parent.parent)

_POLL_SECONDS = 0.2
_STOP_BY_FILE = os.name == "nt"  # there, terminate() kills without a save
_STOP_FILE = "ATARILAB_STOP_FILE"


class Outcome(NamedTuple):
    """How a job ended."""

    state: str
    detail: str = ""


class Job(NamedTuple):
    """Its run folder is `out / name`. Its settings and its output lie beside that."""

    name: str
    command: str
    """One of the launcher's, such as train-rnd, or the path of a user's script."""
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
        return done.exists() and done.read_bytes() == self.receipt.encode() and self._spent_budget()

    def run(
        self, cores: int, should_stop: Callable[[], bool] = lambda: False, variables: Mapping[str, str] | None = None
    ) -> Outcome:
        """Trains, or continues, on `cores` cores. `should_stop` or an interrupt makes it save and end.

        `variables` are added to its environment.
        """
        variables = variables or {}
        self.out.mkdir(parents=True, exist_ok=True)
        settings = {"threads": cores, "env_processes": cores} | self.settings
        self.file(".toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
        with self.file(".log").open("ab") as log:
            log_start = log.tell()
            process = self._start(log.fileno(), variables)
        try:
            while process.poll() is None and not should_stop():
                time.sleep(_POLL_SECONDS)
            interrupted = process.returncode is None
        finally:
            self._stop(process)
        if process.returncode == 0 and self._spent_budget(ask_checkpoint=not interrupted):
            self.file(".done").write_text(self.receipt, encoding="utf-8")
            return Outcome(FINISHED)
        if interrupted or (process.returncode == 0 and self.file("").is_dir()):
            return Outcome(STOPPED)
        cause = self._cause(process.returncode, log_start)
        if machine.MEMORY_SHARE in variables and "memory" in cause:
            cause += " Runs at once share the memory: lower --jobs."
        return Outcome(FAILED, f"{cause} (see {self.file('.log')})")

    def _start(self, log: int, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        arguments = [self.command, "--config", str(self.file(".toml")), "--run-dir", str(self.file(""))]
        environment = {**os.environ, **variables, "PYTHONPATH": python_path()}
        if _STOP_BY_FILE:
            self.file(".stop").unlink(missing_ok=True)
            environment[_STOP_FILE] = str(self.file(".stop"))
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as job; job.train()", *arguments],
            cwd=self.cwd,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            # It gets one signal, from here, and not a second from the terminal.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        """Has it save, if it is still running, and waits for its end."""
        if _STOP_BY_FILE:
            self.file(".stop").touch()
            process.wait()
            self.file(".stop").unlink()
        else:
            process.terminate()
            process.wait()

    def _cause(self, status: int, log_start: int) -> str:
        if status < 0:
            return KILLED
        if status == 0:
            return 'it made no run folder. A script must end in: if __name__ == "__main__": main()'
        lines = self.file(".log").read_bytes()[log_start:].decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if line.startswith("error: ")]
        return (errors or lines or [f"status {status}"])[-1]

    def _spent_budget(self, ask_checkpoint: bool = True) -> bool:
        """The log says so cheaply. If it does not, it may be torn or gone, and the checkpoint decides."""
        run_dir = self.file("")
        try:
            budget = presets.read_toml(run_dir / "config.toml")["total_steps"]
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                last_line = (run_dir / "metrics.jsonl").read_bytes().splitlines()[-1]
                if json.loads(last_line)["step"] >= budget:
                    return True
            return ask_checkpoint and bool(_last_logged_step(run_dir) >= budget)
        except (UsageError, RunError, LookupError, TypeError):
            return False  # the trainer will say what is wrong with the folder


def _last_logged_step(run_dir: Path) -> int:
    from atarilab.runs import checkpoints  # it loads torch, which in the job's process must come after `utils`

    checkpoint, _ = checkpoints.locate(run_dir)
    return int(checkpoint.parts["run"]["last_point"][0])


def python_path() -> str:
    """A PYTHONPATH under which another process finds this package."""
    return os.pathsep.join(filter(None, [PACKAGE_PARENT, os.environ.get("PYTHONPATH")]))


def _stop_when_made(file: Path) -> None:
    while not file.exists():
        time.sleep(_POLL_SECONDS)
    signal.raise_signal(signal.SIGTERM)


def train() -> None:
    """The job's process. If the sweep is killed, it saves and ends rather than run on unseen."""
    processes.when_parent_dies("SIGTERM")
    if _STOP_FILE in os.environ:
        threading.Thread(target=_stop_when_made, args=[Path(os.environ[_STOP_FILE])], daemon=True).start()
    launcher.main()
