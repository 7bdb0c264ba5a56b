"""What several test files need."""

import contextlib
import csv
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time
import typing
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from atarilab.config import settings
from atarilab.exploration.settings import BonusConfig
from atarilab.runs import checkpoints
from atarilab.runs.run import Run

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
STARTED = []
PRESETS = [path for name in ("a3c", "dqn", "rnd", "route") for path in sorted(ROOT.glob(f"configs/{name}/*.toml"))]
OTHER_BONUSES = [
    f.name for f in dataclasses.fields(BonusConfig) if f.name.startswith(("nov", "hash", "blo", "cell", "dora"))
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def latest(run_dir):
    return checkpoints.locate(Path(run_dir))[0]


def episodes(run_dir, name="episodes.csv"):
    """The rows of a CSV log, without the clock."""
    with (Path(run_dir) / name).open() as file:
        return [{k: v for k, v in row.items() if k != "seconds"} for row in csv.DictReader(file)]


def scores(run_dir):
    return [float(row["score"]) for row in episodes(run_dir)]


def points(run_dir):
    """The objects of metrics.jsonl, without the clock."""
    lines = (Path(run_dir) / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k not in ("seconds", "steps_per_s")} for line in lines]


def same(a, b):
    """Whether two nests of tensors and plain values are equal, bit for bit."""
    if isinstance(a, torch.Tensor):
        return torch.equal(a, b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b


def with_gradients(output, leaves):
    """`output` in float32, and the gradients of a sum in which each of its entries has its own weight."""
    weights = torch.arange(output.numel()).view_as(output).cos()
    return [output.float(), *torch.autograd.grad((output * weights).sum(), leaves)]


def assert_each_close(found, expected, tolerance):
    """Each tensor's error is at most `tolerance` of the expected one's norm."""
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def assert_same_run(a, b):
    """Every part of the latest checkpoint but the clock, every game and every log point."""
    first, second = latest(a), latest(b)
    assert first.step == second.step
    assert [name for name in first.parts if name != "run" and not same(first.parts[name], second.parts[name])] == []
    assert episodes(a) == episodes(b)
    assert points(a) == points(b)


def hyperparameters(config_class, *excluded_bases):
    """The settings that a continued run must keep, which are those that change results."""
    excluded = {field.name for base in excluded_bases for field in dataclasses.fields(base)}
    hints = typing.get_type_hints(config_class, include_extras=True)
    return {name for name, hint in hints.items() if settings.ADJUSTABLE not in typing.get_args(hint)} - excluded


def refusal(main, argv, capsys):
    """The message with which `main` refuses bad input, having checked its status and form."""
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in argv])
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert message.startswith("error: ")
    assert len(message.splitlines()) <= 2
    return message


@contextlib.contextmanager
def stopping_at(step):
    """A run inside this block is told to stop once it has reached `step`."""
    with mock.patch.object(Run, "told_to_stop", property(lambda run: run.step >= step)):
        yield


def undocumented(names):
    """The logged names that no page of the docs explains."""
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    return [name for name in names if f"`{name}`" not in docs and f"`{name.partition('/')[0]}/NAME`" not in docs]


def start_script(name, *argv, **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))}
    command = [sys.executable, str(ROOT / name), *map(str, argv)]
    process = subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    STARTED.append(process)
    return process


def wait_until(condition, patience=120):
    give_up = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.05)


def has_logged(run_dir, count=1):
    log = Path(run_dir) / "metrics.jsonl"
    return log.exists() and log.read_text().count("\n") >= count


class StrictDevice(TorchDispatchMode):
    """Makes the meta device as strict as a GPU: operands may not be mixed, and each read-back is counted as a wait."""

    def __init__(self):
        super().__init__()
        self.waits = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            if func is aten._local_scalar_dense.default:
                self.waits += 1
                return 0
            if func is aten._to_copy.default and kwargs.get("device") == CPU:
                self.waits += 1
                return torch.ones(args[0].shape, dtype=args[0].dtype)
            if func is aten.copy_.default and args[0].is_meta:  # an upload, which a GPU allows too
                return args[0]
            assert all(tensor.is_meta or tensor.dim() == 0 for tensor in tensors), f"{func} mixes devices"
        return func(*args, **kwargs)


@contextlib.contextmanager
def compiling_whole():
    """torch.compile allows no graph break, and has its real back end if there is a C++ compiler. Yields its inputs."""
    from torch._inductor import config

    compiler, compiled = torch.compile, []
    backend = "inductor" if shutil.which("g++") else "aot_eager"
    with (
        mock.patch("torch.compile", lambda f: compiled.append(f) or compiler(f, backend=backend, fullgraph=True)),
        config.patch({"fallback_random": True, "cpp.simdlen": 1, "cpp.vec_isa_ok": False, "compile_threads": 1}),
    ):
        yield compiled  # with torch's own noise, and unvectorised, which compiles much sooner
