"""Choosing a device, and what differs on one: precision, determinism and shared cores."""

import warnings
from pathlib import Path

import pytest
import torch

import models
import train_a3c
import train_dqn
import train_rnd
import utils
from atarilab.errors import UsageError
from atarilab.learning import devices, layers, normalisers, precision, transfer
from atarilab.system import contention
from support import CPU, StrictDevice, assert_same_run, needs_cuda, refusal
from test_dqn_training import learner_for, play
from test_rnd import acting


@pytest.fixture
def machine(monkeypatch):
    """With NVIDIA's driver loaded, and a torch that cannot use it."""
    Path("driver").touch()
    monkeypatch.setattr(devices, "DRIVER", Path("driver"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # it asks NVML, which an old driver answers
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return monkeypatch


def old_driver(machine):
    def complaining():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old. Please update", stacklevel=1)
        return False

    machine.setattr(torch.cuda, "is_available", complaining)


def cpu_wheel(machine):
    machine.setattr(torch.version, "cuda", None)


def old_gpu(machine):
    def failing(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore")

    machine.setattr(torch.cuda, "is_available", lambda: True)
    machine.setattr(torch, "ones", failing)


@pytest.mark.parametrize(
    ("fault", "words"), [(old_driver, "too old"), (cpu_wheel, "CPUs only"), (old_gpu, "no kernel")]
)
def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(machine, fault, words, capsys):
    fault(machine)
    assert utils.pick_device("auto") == CPU
    said = capsys.readouterr().err
    assert words in said
    assert "cu126" in said
    with pytest.raises(UsageError, match=words):
        utils.pick_device("cuda")


def test_a_gpu_that_is_hidden_on_purpose_is_no_fault_and_a3c_does_not_ask(machine, capsys):
    assert utils.pick_device("auto", prefer_cpu=True) == CPU
    machine.setenv("CUDA_VISIBLE_DEVICES", "")
    assert utils.pick_device("auto") == CPU
    assert capsys.readouterr().err == ""


def test_mps_is_accepted_where_there_is_one_and_said_to_be_unmeasured(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert "no Apple GPU" in refusal(train_rnd.main, ["--device", "mps"], capsys)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert utils.pick_device("mps").type == "mps"
    assert "unmeasured" in capsys.readouterr().err


class WithoutFloat64(StrictDevice):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        assert not (isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64), func
        return result


@pytest.mark.slow
def test_no_float64_reaches_a_device_that_has_none(monkeypatch):
    meta = torch.device("meta")
    monkeypatch.setattr(precision, "WITHOUT_FLOAT64", {"meta"})
    with WithoutFloat64():
        with acting(meta, env="toys:Dots-v0", whiten_obs=True) as actor:
            actor.collect()
            assert train_rnd.update(actor.agent, train_rnd.estimate(actor.agent), 0)["loss/total"].is_meta
        play(learner_for(meta, bonus="rnd", bonus_encoder="tiny", bonus_features=4, bonus_batch=4), 20)
        assert transfer.upload(torch.rand(2).double(), meta).dtype == torch.float32
    with pytest.raises(UsageError, match="needs float64"):
        learner_for(meta, bonus="simhash")
    assert normalisers.RunningMoments().to(meta).mean.is_cpu


@pytest.mark.parametrize("sigma0", [0, 0.5])
@torch.no_grad()
def test_under_bf16_values_logits_and_q_keep_their_float32_digits(sigma0):
    policy = models.PpoPolicy((3,), 2, "tiny", False, "residual", 1)
    q_network = models.QNetwork((3,), 2, "tiny", 8, False, sigma0, {"kind": "q"}).eval()
    for last in (policy.actor[-1], policy.critic[-1], q_network.advantage[-2]):
        last.weight.zero_()
        last.bias.copy_(torch.tensor([100.01, 100.0])[: len(last.bias)])  # in bfloat16 these are one number
    with precision.bfloat16(CPU, True):
        output = policy(torch.rand(1, 1, 3), torch.zeros(1, 0), torch.zeros(1, 1, dtype=torch.bool))
        q = q_network(torch.rand(1, 3)).q
    assert output.values.item() == pytest.approx(100.01)
    assert output.distribution.log_probs.diff().item() == pytest.approx(-0.01, abs=1e-4)
    assert q[0].tolist() == pytest.approx([100.01, 100])


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"head": "iqn", "munchausen": True}, {"head": "q", "noisy": False}])
def test_bf16_moves_dqns_loss_by_under_1_percent_and_its_gradient_by_under_10(settings):
    results = []
    for bf16 in (False, True):
        torch.manual_seed(0)
        sizes = {"encoder": "nature", "hidden": 128, "batch_size": 32, "learning_starts": 60, "frame_size": 44}
        learner = learner_for(env="breakout", **sizes, **settings, bf16=bf16)
        play(learner, 62)
        gradient = torch.cat([weight.grad.flatten() for weight in learner.agent.parameters])
        results.append((learner.means.take()["loss/total"], gradient))
    (loss, gradient), (rough_loss, rough_gradient) = results
    assert rough_loss == pytest.approx(loss, rel=0.01)
    assert 0 < (rough_gradient - gradient).norm() < 0.1 * gradient.norm()


def test_the_deterministic_pooling_is_torchs():
    x = torch.randn(2, 3, 11, 11, requires_grad=True)
    expected = torch.nn.AdaptiveMaxPool2d(6)(x)
    with devices.deterministic():
        found = layers.AdaptiveMaxPool2d(6)(x)
    assert "Adaptive" not in found.grad_fn.name()
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in (found, expected)))


TOY = {"env": "toys:Dots-v0", "threads": 1, "env_processes": 1, "hidden": 8, "encoder": "der", "eval_steps": 0}
TOY |= {"learning_starts": 8, "replay_size": 100, "log_steps": 8, "priority_beta_end": 0.4}


def test_deterministic_holds_for_the_run_alone_and_a3c_refuses_it(monkeypatch, capsys):
    seen, loss = [], train_dqn.q_loss
    monkeypatch.setattr(
        train_dqn, "q_loss", lambda *args: seen.append(torch.are_deterministic_algorithms_enabled()) or loss(*args)
    )
    train_dqn.train(train_dqn.Config(**TOY, total_steps=16, deterministic=True))
    assert seen == [True, True]
    assert not torch.are_deterministic_algorithms_enabled()
    capsys.readouterr()
    assert "race" in refusal(train_a3c.main, ["--deterministic"], capsys)


@needs_cuda
@pytest.mark.parametrize("encoder", ["nature", "impala"])
def test_a_deterministic_run_resumes_exactly_on_a_gpu(encoder):
    for folder, steps in (("unbroken", 64), ("broken", 32), ("broken", 64)):
        settings = TOY | {"encoder": encoder, "device": "cuda", "deterministic": True, "total_steps": steps}
        train_dqn.train(train_dqn.Config(**settings), Path(folder))
    assert_same_run("unbroken", "broken")


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "share", "said"), [(2, 0.6, 1), (2, 0.05, 0), (1, 0.6, 0)])
def test_threads_that_wait_for_cores_are_told_once_what_to_change(threads, share, said, monkeypatch, capsys):
    monkeypatch.setattr(contention.Contention, "share", lambda _: share)
    train_dqn.train(train_dqn.Config(**TOY | {"threads": threads, "total_steps": 16, "learning_starts": 15}))
    assert capsys.readouterr().out.count("resume it with --threads 1") == said


def test_the_wait_for_a_core_is_read_from_every_thread(monkeypatch):
    def write(waits):
        for thread, nanoseconds in enumerate(waits):
            Path(f"task/{thread}").mkdir(parents=True, exist_ok=True)
            Path(f"task/{thread}/schedstat").write_text(f"7 {nanoseconds} 3\n")

    monkeypatch.setattr(contention, "_THREADS", Path("task"))
    monkeypatch.setattr(contention.time, "monotonic", iter([10.0, 14.0]).__next__)
    write([10**9, 0])
    measure = contention.Contention()
    write([2 * 10**9, 10**9])
    share = measure.share()
    monkeypatch.undo()
    assert share == 0.5


@pytest.mark.parametrize(
    ("flag", "has_kernels", "said"), [("--bf16", False, 1), ("--bf16", True, 0), ("--no-bf16", False, 0)]
)
def test_bf16_on_a_cpu_without_its_kernels_gets_a_note(flag, has_kernels, said, monkeypatch, capsys):
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: has_kernels)
    flags = "--env CartPole-v1 --total-steps 4 --replay-size 100 --hidden 8 --eval-steps 0 --device cpu --threads 1"
    train_dqn.main([*flags.split(), flag])
    assert capsys.readouterr().out.count("no fast bfloat16 kernels") == said
