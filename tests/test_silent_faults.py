"""What a researcher's first edits must not get wrong in silence.

These tests use only what release 0.1.0 offered, so the file also runs in a checkout of that, where every one fails.
"""

import csv
import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import evaluate
import models
import train_rnd
from atarilab.analysis import compare
from atarilab.learning import encoders
from atarilab.runs.metrics import Means

TOY = ["--env", "CartPole-v1", "--num-envs", "2", "--rollout-steps", "32", "--epochs", "1", "--minibatches", "1"]
TOY += ["--bonus", "none", "--total-steps", "64", "--threads", "1", "--env-processes", "1", "--device", "cpu"]


@pytest.fixture
def frames():
    """They are mostly background, as a game's are."""
    frames = torch.zeros(32, 4, 84, 84, dtype=torch.uint8)
    frames[:, :, 40:44, 40:44] = torch.randint(255, (32, 4, 4, 4), dtype=torch.uint8)
    return frames


@pytest.fixture
def encoder():
    return encoders.build("nature", (4, 84, 84))


@pytest.fixture
def fork(monkeypatch):
    def copy_and_import(*edits):
        text = Path(train_rnd.__file__).read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        Path("train_mine.py").write_text(text)
        spec = importlib.util.spec_from_file_location("train_mine", Path("train_mine.py").resolve())
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "train_mine", module)
        spec.loader.exec_module(module)
        return module

    return copy_and_import


def last_point(run_dir):
    return json.loads(Path(run_dir, "metrics.jsonl").read_text().splitlines()[-1])


def test_a_layer_between_the_convolutions_is_run(encoder, frames):
    without = encoder(frames)
    encoder.convs.insert(1, nn.LayerNorm([32, 20, 20]))
    assert not torch.allclose(encoder(frames), without)


def test_padding_counts_at_every_batch_size(encoder, frames):
    encoder.convs[1].padding = (2, 2)
    assert encoder(frames).shape[1] == encoder(frames[:1]).shape[1] == 5184


def test_a_hook_on_the_first_convolution_fires(encoder, frames):
    shapes = []
    encoder.convs[0].register_forward_hook(lambda _module, _inputs, output: shapes.append(output.shape))
    encoder(frames[:1])
    assert shapes == [(1, 32, 20, 20)]


def test_a_gradient_has_a_gradient(frames):
    network = models.QNetwork((4, 84, 84), 3, "nature", 512, False, 0.0, {"kind": "q"})
    weight = network.encoder.convs[0].weight
    (gradient,) = torch.autograd.grad(network(frames).q.square().sum(), weight, create_graph=True)
    gradient.square().sum().backward()
    assert weight.grad.abs().sum() > 0


@pytest.mark.slow
def test_compare_does_not_pool_a_copy_with_the_baseline(fork):
    train_rnd.main([*TOY, "--seed", "1", "--run-dir", "runs/baseline"])
    fork().main([*TOY, "--seed", "2", "--run-dir", "runs/mine"])
    compare.main([])
    rows = csv.DictReader(Path("comparison.csv").read_text().splitlines())
    assert {(row["group"], row["runs"]) for row in rows} == {("rnd", "1"), ("train_mine.py", "1")}


def test_a_copy_does_not_resume_the_baseline(fork):
    mine = fork()
    mine.main([*TOY, "--run-dir", "runs/mine"])
    train_rnd.main([*TOY, "--run-dir", "runs/baseline"])
    mine.main(["--resume", "--total-steps", "128"])
    assert (last_point("runs/baseline")["step"], last_point("runs/mine")["step"]) == (64, 128)


def test_a_copy_with_its_own_algorithm_name_is_scored(fork):
    fork(('"rnd", config', '"mine", config'), ('Config, "rnd"', 'Config, "mine"')).main([*TOY, "--run-dir", "run"])
    result = evaluate.evaluate(evaluate.Options("run", 4, device="cpu", env_processes=1))
    assert (result["algorithm"], result["episodes"]) == ("mine", 4)


def test_a_metric_that_only_some_calls_give_is_their_mean():
    means = Means()
    for metrics in ({"always": 1.0, "early": 4.0}, {"always": 3.0, "late": 6.0}):
        means.add(metrics)
    assert means.take() == {"always": 2.0, "early": 4.0, "late": 6.0}


def test_a_diagnostic_that_is_not_a_number_does_not_end_the_run(fork):
    entry = '"policy/entropy": entropy,'
    fork((entry, f'{entry} "mine/ratio": entropy * torch.nan,')).main([*TOY, "--run-dir", "run"])
    assert last_point("run")["step"] == 64


def test_a_loss_term_that_is_added_as_a_mean_has_its_full_weight(fork):
    edit = ('"loss/total": ', '"loss/total": -3 * output.distribution.entropy().mean() + ')
    fork(edit).main([*TOY, "--entropy-weight", "0", "--run-dir", "edited"])
    train_rnd.main([*TOY, "--entropy-weight", "3", "--run-dir", "flagged"])
    assert last_point("edited")["loss/total"] == pytest.approx(last_point("flagged")["loss/total"], rel=1e-4)
