from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evaluate
import train_a3c
import train_dqn
import train_rnd
from atarilab.config import settings
from atarilab.runs import command_line
from support import refusal


def parsed(*argv):
    return command_line.parse_trainer(train_rnd.Config, "rnd", train_rnd.PRESETS, argv, "")[0]


def test_the_defaults_are_the_papers():
    paper = {"num_envs": 128, "rollout_steps": 128, "epochs": 4, "minibatches": 4, "lr": 1e-4, "clip_range": 0.1}
    paper |= {"entropy_weight": 0.001, "gae_lambda": 0.95, "gamma_ext": 0.999, "gamma_int": 0.99, "ext_weight": 2}
    paper |= {"int_weight": 1, "predictor_share": 0.25, "sticky_prob": 0.25, "max_episode_steps": 4500, "noop_max": 0}
    paper |= {"total_steps": 30_000 * 128 * 128, "max_grad_norm": 0, "life_loss_terminal": False}
    assert paper.items() <= parsed().values().items()


@pytest.mark.parametrize("text", ["100000", "100_000", "1e5", "100k", "0.1M"])
def test_counts(text):
    assert parsed("--total-steps", text).total_steps == 100_000


@given(st.integers(0, 10**12))
def test_a_count_reads_back_exactly(count):
    assert {settings.parse_count(text) for text in (f"{count}", f"{count:_}", f"{count}e-3k")} == {count}


def test_flags_win_over_a_config_in_any_order():
    Path("mine.toml").write_text("lr = 1\nnum-envs = 8\ntotal_steps = 1e6\nshuffle = true")
    config = parsed("--lr", "0.5", "--config", "mine.toml", "--no-shuffle")
    assert config == parsed("--config", "mine.toml", "--no-shuffle", "--lr", "0.5")
    assert config == train_rnd.Config(lr=0.5, num_envs=8, total_steps=1_000_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--epoch 4", "--epochs"),
        ("--config labtop", "laptop"),
        ("--config typo.toml", "Did you mean epochs"),
        ("--config broken.toml", "line 1"),
        ("--gamma-ext 1.5", "at most 1"),
        ("--lr nan", "finite"),
        ("--num-envs 1.5", "whole number"),
        ("--num-envs 6 --policy gru", "does not divide"),
        ("--policy lstm", "gru"),
        ("--env montezuma_revenj", "montezuma_revenge"),
        ("--device gpu", "cuda:N"),
        (f"--device cuda:{torch.cuda.device_count()}", "--device auto"),
        ("--env toys:Dots-v0 --rollout-steps 1B", "Lower --num-envs"),
        ("--resume", "no rnd run"),
        ("--lr", "--lr needs a value"),
        ("--seed --shuffle", "--seed needs a value"),
        ("--shuffle=yes", "takes no value"),
        ("--shuffle yes", "Switches take no value"),
        ("--num_envs=x", "--num-envs: 'x'"),
        ("--encoder natur", "nature, rnd, small, der, tiny, impala"),
        ("--bonus-encoder huge", "--bonus-encoder"),
        ("--bonus-features 1e9", "at most 65,536"),
    ],
)
def test_bad_input_is_named_before_a_run_folder_is_made(argv, words, capsys):
    Path("typo.toml").write_text("epoch = 4")
    Path("broken.toml").write_text("env = pong")
    assert words in refusal(train_rnd.main, [*argv.split(), "--max-minutes", "1e-9"], capsys)
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("main", "argv", "words"),
    [
        (train_dqn.main, "--eval-games 1e9", "--eval-games must be at least 1 and at most 100,000"),
        (train_a3c.main, "--eval-games 1e9", "at most 100,000"),
        (evaluate.main, "--episodes 1e9", "at most 100,000"),
        (train_dqn.main, "--config smoke --batch-size 1e7", "Lower --batch-size."),
        (train_dqn.main, "--atoms 1e9", "--atoms"),
        (train_dqn.main, "--quantiles 1e9", "--quantiles"),
        (train_dqn.main, "--bootstrap-heads 1e9", "--bootstrap-heads"),
        (train_dqn.main, "--steps-per-update 1e-9", "at least 0.0001"),
        (train_a3c.main, "--warmup-steps 1e9", "--warmup-steps"),
    ],
)
def test_a_size_past_its_limit_is_refused_by_its_own_name(main, argv, words, capsys):
    assert words in refusal(main, argv.split(), capsys)
