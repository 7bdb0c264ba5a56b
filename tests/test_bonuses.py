"""Each bonus against its definition, and through both trainers."""

import collections
import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import enjoy
import train_dqn
import train_rnd
from atarilab.errors import UsageError
from atarilab.exploration import catalogue, tables
from atarilab.exploration.bonus import Bonus, Setup, States, Transitions
from atarilab.exploration.settings import BonusConfig
from support import OTHER_BONUSES, ROOT, assert_same_run, latest, points, refusal, stopping_at, undocumented

EXAMPLE = f"{ROOT / 'examples' / 'my_bonus.py'}:Surprise"


def build(name, shape=(3,), per_action=False, **settings):
    torch.manual_seed(0)
    return catalogue.build(
        shape, 2, per_action, {"bonus": name, "bonus_features": 8, "bonus_encoder": "tiny"} | settings
    )


def states(bonus, frames, starts=False):
    return States(frames=frames, keys=bonus.key(States(frames=frames, envs=list(range(len(frames))), starts=starts)))


def step(now, actions, then, terminated=False, truncated=False):
    endings = {
        "terminated": torch.tensor([terminated] * len(actions)),
        "truncated": torch.tensor([truncated] * len(actions)),
    }
    return Transitions(state=now, actions=torch.tensor(actions), next_state=then, precomputed=None, **endings)


@pytest.mark.slow
@given(st.integers(0, 2**31))
def test_tables_count_like_a_dictionary_and_a_crowded_filter_only_overcounts(seed):
    random, truth = np.random.default_rng(seed), collections.Counter()
    known = random.integers(-(2**63), 2**63 - 1, 1500)
    exact, roomy, crowded = tables.ExactTable(3), tables.BloomFilter(100_000), tables.BloomFilter(50)
    for keys, actions in zip(random.choice(known, (3, 900)), random.integers(3, size=(3, 900)), strict=True):
        truth.update(zip(keys.tolist(), actions.tolist(), strict=True))
        for table in (exact, roomy, crowded):
            table.add(keys, actions)
    expected = np.array([[truth[key, action] for action in range(3)] for key in known.tolist()])
    for table, restored in ((exact, tables.ExactTable(3)), (roomy, tables.BloomFilter(100_000))):
        restored.load_state_dict(table.state_dict())
        assert (restored.get(known[:, None], np.arange(3)) == expected).all()
        assert restored.distinct == table.distinct == len(truth)
    assert (crowded.get(known[:, None], np.arange(3)) >= expected).all()
    assert tables.primes_below(950, 6) == [947, 941, 937, 929, 919, 911]


@pytest.mark.parametrize(("per_action", "counts"), [(True, [4, 1, 1]), (False, [5, 5, 1])])
def test_a_count_bonus_is_one_over_the_root_of_the_visits(per_action, counts):
    bonus = build("simhash", per_action=per_action)
    a, b = (states(bonus, frame[None]) for frame in torch.eye(3)[:2])
    for action in (0, 0, 1, 0, 0):
        bonus.visit(step(a, [action], b))
    rewards = [bonus.reward(step(*asked)).item() for asked in ((a, [0], b), (a, [1], b), (b, [0], a))]
    assert rewards == pytest.approx([count**-0.5 for count in counts])
    assert not per_action or bonus.counts(a).tolist() == [[4, 1]]


def test_simhash_merges_exactly_the_frames_whose_signs_agree_in_any_batch():
    bonus, frames = build("simhash", hash_bits=4), torch.randn(60, 3)
    keys, signs = states(bonus, frames).keys, frames.double() @ bonus.projection > 0
    assert torch.equal(keys[:, None] == keys, (signs[:, None] == signs).all(2))
    assert [states(bonus, frame[None]).keys.item() for frame in frames] == keys.tolist()


def test_cells_are_the_frames_blocks_in_eight_shades():
    frames = torch.full((4, 1, 80, 88), 64, dtype=torch.uint8)
    frames[1] += 31
    frames[2, 0, :10, :8] = 96
    frames[3, 0, 0, 0] = 255
    keys = states(build("cells", (1, 80, 88)), frames).keys
    assert (keys == keys[0]).tolist() == [True, True, False, True]


@torch.no_grad()
def test_noveld_pays_the_rise_in_novelty_once_in_an_episode():
    bonus, frames = build("noveld", whiten_bonus=False), torch.tensor([[0.0, 0, 0], [9, -9, 4]])
    bonus.predictor.rest[-1].weight *= 5
    near, far = ((bonus.predictor(frames) - bonus.target(frames)).double().square().sum(1) ** 0.5).tolist()
    assert far > 2 * near

    def episode(*visited):
        seen = [states(bonus, frames[index, None], starts=t == 0) for t, index in enumerate(visited)]
        return [bonus.reward(step(seen[t], [0], seen[t + 1])).item() for t in range(len(seen) - 1)]

    assert episode(0, 1, 0, 1) == pytest.approx([far - near / 2, 0, 0])
    assert episode(1, 0) == [0]
    assert episode(0, 1) == pytest.approx([far - near / 2])


def test_rnd_per_action_learns_only_the_action_that_was_taken():
    bonus = build("rnd", per_action=True)
    here, optimiser = states(bonus, torch.ones(1, 3)), torch.optim.Adam(bonus.trained_parameters(), 1e-2)
    for _ in range(100):
        optimiser.zero_grad()
        bonus.loss(step(here, [0], here)).backward()
        optimiser.step()
    assert bonus.reward(step(here, [0], here)) < bonus.reward(step(here, [1], here)) / 20


def test_doras_targets_are_n_step_sarsa_without_reward():
    bonus, frames = (
        build("dora", per_action=True, dora_gamma=0.9, dora_n_step=2, dora_steps_per_update=99),
        torch.randn(7, 1, 3),
    )
    assert bonus.action_bonuses(frames[0]).tolist() == [pytest.approx([math.log(2) ** -0.5] * 2)]
    torch.nn.init.normal_(bonus.target.rest[-1].weight)
    for t, frame in enumerate(frames):
        bonus.visit(step(States(frames=frame), [t % 2], None, terminated=t == 2, truncated=t == 4))
    e = [bonus.target(frame).sigmoid()[0, t % 2].item() for t, frame in enumerate(frames)]
    assert bonus.targets(torch.arange(5), torch.zeros(5).long()).tolist() == pytest.approx(
        [0.81 * e[2], 0, 0, 0.9 * e[4], e[4]]
    )


def dora_after_repeating(**settings):
    bonus, here = build("dora", per_action=True, **{"dora_target_steps": 8} | settings), States(frames=torch.ones(1, 3))
    for _ in range(40):
        bonus.visit(step(here, [0], here))
    return bonus.action_bonuses(here.frames)[0].tolist()


def test_doras_bonus_falls_for_the_action_that_is_repeated():
    taken, other = dora_after_repeating(dora_gamma=0.5)
    assert taken < 0.9 * other


@pytest.mark.slow
def test_every_setting_of_the_other_bonuses_has_an_effect():
    frames = torch.randint(256, (40, 1, 16, 16), dtype=torch.uint8) // 8 + 100

    def paid(name, **settings):
        if name == "dora":
            return dora_after_repeating(**settings)
        bonus = build(name, frames.shape[1:], **settings)
        steps = step(states(bonus, frames.flip(0), starts=True), [0] * 40, states(bonus, frames))
        bonus.visit(steps)
        return bonus.reward(steps).tolist()

    changes = {
        ("noveld", ()): {"noveld_alpha": 0.1},
        ("simhash", (("hash_bits", 999),)): {"hash_bits": 1, "bloom_size": 20},
        ("cells", (("cell_rows", 1), ("cell_columns", 1))): {"cell_rows": 16, "cell_columns": 16, "cell_levels": 256},
        ("dora", ()): {
            "dora_gamma": 0.1,
            "dora_n_step": 1,
            "dora_lr": 0.1,
            "dora_batch": 1,
            "dora_steps_per_update": 1,
            "dora_target_steps": 99,
        },
    }
    frames += 12  # so that means lie near the edge of a shade
    assert {name for some in changes.values() for name in some} == set(OTHER_BONUSES)
    for (bonus, base), some in changes.items():
        assert [
            name for name in some if paid(bonus, **dict(base) | {name: some[name]}) == paid(bonus, **dict(base))
        ] == []


COMMON = "--env toys:Dots-v0 --threads 1 --env-processes 1 --device cpu --max-episode-steps 7 --total-steps 96"
COMMON += " --num-envs 2 --encoder tiny --bonus-encoder tiny --bonus-features 8 --bloom-size 999 --dora-batch 4"
TRAINERS = {
    "rnd": (train_rnd, "--rollout-steps 8 --epochs 1 --minibatches 2 --warmup-steps 3 --heads linear"),
    "dqn": (
        train_dqn,
        "--hidden 8 --learning-starts 16 --batch-size 4 --replay-size 60 --bonus-batch 5 --log-steps 32 --eval-steps 0",
    ),
}


def train(trainer, folder, bonus, *more):
    script, flags = TRAINERS[trainer]
    script.main([*COMMON.split(), *flags.split(), "--run-dir", folder, "--bonus", bonus, *more])


@pytest.mark.slow
@pytest.mark.parametrize("bonus", [*catalogue.BUILT_IN, EXAMPLE], ids=lambda name: name[-8:])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_every_bonus_trains_logs_and_resumes_exactly(trainer, bonus):
    train(trainer, "unbroken", bonus)
    with stopping_at(46):
        train(trainer, "broken", bonus)
    assert latest("broken").step < 96
    train(trainer, "broken", bonus)
    assert_same_run("unbroken", "broken")
    last = points("broken")[-1]
    assert min(last["bonus/raw"], last["bonus/normalised"]) > 0
    assert undocumented(last) == []


def test_the_example_in_the_docs_is_the_one_that_is_tested_and_it_learns():
    assert (ROOT / "examples" / "my_bonus.py").read_text() in (ROOT / "docs" / "own-bonus.md").read_text()
    train("rnd", "run", EXAMPLE, "--env", "toys:Lock-v0", "--lr", "0.01", "--predictor-share", "1", "--epochs", "4")
    assert points("run")[-1]["bonus/raw"] < points("run")[0]["bonus/raw"] / 2


@pytest.mark.slow
def test_a_bonus_that_a_run_names_is_loaded_only_when_allowed(capsys):
    Path("mine.py").write_text((ROOT / "examples" / "my_bonus.py").read_text() + "\nopen('ran', 'w').close()\n")
    train("rnd", "run", "mine.py:Surprise", "--env", "atarilab/Chain-v0")
    Path("ran").unlink()
    assert "--allow-import" in refusal(train_rnd.main, ["--resume", "run"], capsys)
    enjoy.main(["run", "--record", "film.mp4"])
    assert not Path("ran").exists()
    enjoy.main(["run", "--record", "film.mp4", "--allow-import"])
    Path("ran").unlink()
    train_rnd.main(["--resume", "run", "--allow-import", "--total-steps", "112"])
    assert latest("run").step == 112


def test_plain_attributes_are_saved_and_others_are_refused_by_name():
    def fresh():
        bonus = Bonus(Setup((3,), 2, False, BonusConfig()))
        bonus.table, bonus.queue = collections.defaultdict(lambda: np.zeros(2)), collections.deque(maxlen=2)
        bonus.random, bonus.counter = np.random.default_rng(0), collections.Counter()
        return bonus

    used, restored = fresh(), fresh()
    used.table[b"", 1][0], used.late = 5, {frozenset({np.int64(3)}): [None, 1.5]}
    used.queue.extend("abc")
    used.counter.update("aab")
    used.random.random()
    used.made_late, used.last_loss = [np.random.default_rng(1)], torch.ones(1, requires_grad=True) * 2
    torch.save(used.state_dict(), "saved")
    restored.load_state_dict(torch.load("saved", weights_only=True))
    assert (restored.table[b"", 1].tolist(), restored.table["new"].tolist()) == ([5, 0], [0, 0])
    assert (restored.queue, restored.queue.maxlen, restored.counter, restored.late) == (
        used.queue,
        2,
        used.counter,
        used.late,
    )
    assert restored.random.random() == used.random.random()
    assert restored.made_late[0].random() == used.made_late[0].random()
    assert not copy.deepcopy(used.state_dict())["_extra_state"]["last_loss"].requires_grad
    used.helper = tables.ExactTable(1)
    with pytest.raises(UsageError, match="Make it in __init__"):
        used.state_dict()
    used.where = Path()
    with pytest.raises(UsageError, match=r"Bonus\.where cannot be saved"):
        used.state_dict()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--bonus simhsh", "Did you mean simhash"),
        ("--bonus missing.py:X", "no file missing.py"),
        ("--bonus bad.py:Wid", "Did you mean Wide"),
        ("--bonus bad.py:torch", "must subclass"),
        ("--bonus noveld --bonus-per action", "only be paid per state"),
        ("--bonus cells --env toys:Lock-v0", "needs images"),
        ("--bonus dora --env toys:Aim-v0", "needs discrete actions"),
        ("--bonus bad.py:Wide", "shape [16, 1]"),
    ],
)
def test_bad_bonuses_are_named(flags, words, capsys):
    source = "import torch\nfrom atarilab.exploration.bonus import Bonus\nclass Wide(Bonus):\n"
    Path("bad.py").write_text(source + "    def reward(self, steps): return torch.ones(len(steps.actions), 1)")
    assert words in refusal(train_rnd.main, f"{COMMON} {TRAINERS['rnd'][1]} {flags}".split(), capsys)
