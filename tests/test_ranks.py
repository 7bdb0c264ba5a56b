"""One RND run over two ranks computes what one process does."""

import datetime
import os
import signal
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch

import train_rnd
from atarilab.errors import RunError
from atarilab.learning import ranks
from atarilab.learning.ranks import Ranks
from atarilab.playing import evaluation
from atarilab.runs import run
from atarilab.system import processes
from support import CPU, ROOT, episodes, latest, points, refusal, same, wait_until

BASE = {
    "env": "toys:Dots-v0",
    "num_envs": 4,
    "rollout_steps": 8,
    "max_episode_steps": 9,
    "warmup_steps": 4,
    "epochs": 2,
}
BASE |= {"encoder": "tiny", "bonus_encoder": "tiny", "bonus_features": 8, "heads": "linear", "predictor_share": 0.5}
BASE |= {"threads": 1, "env_processes": 1, "device": "cpu", "adam_eps": 1e-3, "lr": 1e-3, "minibatches": 2}
CASES = {
    "plain": {},
    "shuffled": {"shuffle": True, "whiten_obs": True, "normalise_advantages": True, "max_grad_norm": 0.5},
    "recurrent": {"policy": "gru", "shuffle": True, "minibatches": 4},  # each minibatch is all on one rank
}


def train(case, folder, steps):
    return train_rnd.train(train_rnd.Config(**BASE | CASES[case], total_steps=steps), Path(folder))


def rank(index, ports):
    """Trains each case for one iteration and then continues it, and notes its own weights."""
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "RANK": str(index), "GLOO_SOCKET_IFNAME": "lo"}
    agents, build = [], train_rnd.Agent
    train_rnd.Agent = lambda *args: agents.append(build(*args)) or agents[-1]
    for case in CASES:
        for steps in (32, 64):
            os.environ["MASTER_PORT"] = str(ports.pop())
            train(case, f"{case}-{index}", steps)
        torch.save([agents[-1].parts[name].state_dict() for name in ("policy", "bonus")], f"{case}-{index}.pt")
    assert not gloo_threads()
    os.environ["MASTER_PORT"] = str(ports.pop())
    join_as_on_gpus()
    os.environ["MASTER_PORT"] = str(ports.pop())
    stop_one_rank_inside_an_iteration(index)
    for stop in (True, False):
        os.environ["MASTER_PORT"] = str(ports.pop())
        score_a_teacher(index, stop)
    assert agents[-1].teacher.best_score == 100
    os.environ["MASTER_PORT"] = str(ports.pop())
    keep_the_other_rank_waiting(index)


def gloo_threads():
    """One that outlives its run can abort the exit."""
    return [name for name in Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()]


def join_as_on_gpus():
    """Gloo stands in for NCCL, and the host's tensors have a second group."""
    join = torch.distributed.init_process_group
    with (
        mock.patch("torch.distributed.is_nccl_available", return_value=True),
        mock.patch("torch.distributed.init_process_group", lambda _, timeout: join("gloo", timeout=timeout)),
        ranks.joining(torch.device("cuda")) as both,
    ):
        assert both.all(True)
    assert not gloo_threads()


def stop_one_rank_inside_an_iteration(index):
    run._LONG_ITERATION = 0
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # a worker is started with it blocked
    update = train_rnd.update

    def signalled(agent, targets, step):
        if index == 1 and step == 32:
            signal.raise_signal(signal.SIGTERM)
        return update(agent, targets, step)

    with mock.patch.object(train_rnd, "update", signalled):
        train("plain", f"stopped-{index}", 96)


def score_a_teacher(index, stop):
    """Each rank's games have another score. With `stop`, rank 1 is signalled during them."""
    play = evaluation.play

    def playing(*args):
        if stop and index == 1:
            signal.raise_signal(signal.SIGTERM)
        games = play(*args)
        assert (games is None) == (stop and index == 1)
        return games and [game._replace(score=100 + index) for game in games]

    flags = "--num-envs 2 --rollout-steps 4 --warmup-steps 0 --bonus none --total-steps 8 --epochs 1 --minibatches 1"
    flags += f" --max-episode-steps 5 --threads 1 --env-processes 1 --device cpu --run-dir taught-{stop}-{index}"
    with mock.patch.object(evaluation, "play", playing):
        train_rnd.main(["--init-from", str(ROOT / "pretrained" / "montezuma-route.pt"), *flags.split()])


def keep_the_other_rank_waiting(index):
    with ranks.joining(CPU) as both:
        both.all(True)
        torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.5))
        if index == 1:
            wait_until(Path("gave up").exists)
        else:
            with pytest.raises(RunError, match="lost another rank"):
                both.all(True)
            Path("gave up").touch()


@pytest.mark.slow
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_ranks_equal_one_process_and_either_can_continue_the_other():
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2 * len(CASES) + 5)]
    ports = [server.getsockname()[1] for server in sockets]
    for server in sockets:
        server.close()
    started = [processes.start(rank, index, ports, import_main=False) for index in range(2)]
    processes.end(started, patience=180)
    assert [process.exitcode for process in started] == [0, 0]
    assert latest("stopped-0").step == 32  # both ranks dropped the iteration, and rank 0 saved what came before it
    assert (latest("taught-True-0").step, latest("taught-True-0").parts["teacher"]["best_score"]) == (0, None)
    assert latest("taught-False-0").step == 8
    for case in CASES:
        assert same(*(torch.load(f"{case}-{index}.pt") for index in range(2)))
        assert not Path(f"{case}-1").exists()
        one, two = train(case, case, 96), train(case, f"{case}-0", 96)
        assert episodes(one) == episodes(two)
        for name in ("policy", "bonus", "bonus_scaler"):
            torch.testing.assert_close(latest(two).parts[name], latest(one).parts[name], atol=2e-6, rtol=1e-4)
        for found, expected in zip(points(two), points(one), strict=True):
            assert 0 <= found.pop("ranks/communication", 0) <= 1
            assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_the_ranks_shares_of_a_minibatch_make_up_the_whole():
    batch, minibatch = torch.rand(5, 6), torch.randperm(30)[None, :17]
    shares = [r.shard(batch, 1).flatten()[r.shard_indices(minibatch)] for r in (Ranks(index, 3) for index in range(3))]
    assert sorted(torch.cat(shares, 1)[0].tolist()) == sorted(batch.flatten()[minibatch][0].tolist())


def test_environments_that_do_not_divide_among_the_ranks_are_refused(capsys, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "among 3 ranks" in refusal(train_rnd.main, [], capsys)
