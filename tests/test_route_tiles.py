"""Reading whole screens as tiles, and the policy that plays from them."""

import functools
import io
from pathlib import Path

import numpy as np
import pytest
import torch

import atarilab
import enjoy
import envs
import models
import train_route
from atarilab.errors import UsageError
from atarilab.playing.tile_player import TilePlayer
from atarilab.routes import course, scout, tiles
from atarilab.routes.avatar import Avatar
from atarilab.routes.curriculum import Curriculum
from atarilab.routes.landmarks import Landmarks
from atarilab.routes.practice import TilePractice
from atarilab.routes.settings import RouteConfig
from support import CPU, assert_same_run, latest, points, stopping_at
from test_route_training import train
from test_routes import DITHERING, kit

PLAYER = Avatar((200,), (32,))
TILES = {"encoder": "tiles", "frame_size": 84}


def screen(x, y=100, room=0, score=0, gate=False, lives=3):
    picture = np.zeros((210, 160), np.uint8)
    picture[120:, 40 * room : 40 * room + 60] = 80
    picture[4:10, 100 : 104 + score // 50] = 150
    picture[14:18, 60 : 60 + 4 * lives] = 120
    picture[80:118, 90:93] = 60 * gate
    picture[y - 4 : y + 4, x - 2 : x + 2] = 200
    return picture


def walk(**fields):
    return [screen(x, **fields) for x in range(10, 150, 5)]


@functools.cache
def landmarks():
    """It scores in the first room, crosses the second, and comes back to the first."""
    legs = [(0, 0), (0, 100), (1, 100), (1, 400), (0, 400)]
    screens = [picture for room, score in legs for picture in walk(room=room, score=score)]
    return Landmarks.of(PLAYER, np.array(screens), np.repeat([score for _, score in legs], len(walk())))


def rows(*screens):
    return tiles.read(landmarks(), np.array(screens))[: tiles.TILES]


def test_landmarks_tell_the_scene_and_the_score_wherever_the_player_is_and_with_any_lives():
    known = landmarks()
    assert len(known.backgrounds) == 2
    assert not (known.backgrounds == 200).any()
    random = np.random.default_rng(0)
    for _ in range(50):
        room, score = int(random.integers(2)), int(random.choice([0, 100, 400]))
        x, y, lives = random.integers([5, 30, 0], [155, 200, 6])
        seen = screen(x, y, room, score, gate=random.random() < 0.5, lives=lives)
        assert (known.scene(seen), known.score(seen)) == (room, score)


def test_a_longer_route_leaves_the_tiles_of_known_places_as_they_were():
    screens = walk(room=2) + walk(room=1) + walk(room=1, score=100) + walk(room=0, score=900)
    longer = Landmarks.of(PLAYER, np.array(screens), np.repeat([0, 0, 100, 900], len(walk())), known=landmarks())
    stack = np.array(walk(room=1, score=100)[:4])
    assert longer.scene(screen(50, room=2)) == 2
    assert np.array_equal(tiles.read(longer, stack), tiles.read(landmarks(), stack))


def test_a_route_of_two_steps_and_no_player_still_gives_a_reading():
    blind = Landmarks.from_bytes(Landmarks.of(Avatar(), np.array(walk()[:2]), [0, 0]).to_bytes())
    readings = [tiles.read(blind, screen(x)[None]) for x in (20, 120)]
    assert not np.array_equal(*readings)  # its views are of the whole screen


def test_near_places_share_more_tiles_than_far_ones_and_another_score_shares_few():
    here = rows(*[screen(40)] * 4)
    others = [screen(42), screen(50), screen(130)]
    shared = [(rows(*[other] * 4) == here).sum() for other in others]
    assert tiles.TILES > shared[0] > shared[1] > shared[2]
    assert rows(*[screen(40, score=100)] * 4)[tiles.PLACE] != here[tiles.PLACE]
    assert np.array_equal(rows(*[screen(40, lives=1)] * 4), here)


def test_each_phase_of_a_gate_and_each_way_of_moving_has_its_own_tiles():
    phases = ["0000", "1111", "1110", "1100", "0001", "0011"]
    gates = [tuple(rows(*(screen(70, gate=on == "1") for on in phase))) for phase in phases]
    moves = [tuple(rows(*(screen(70 - dx * age) for age in (3, 2, 1, 0)))) for dx in (-4, 4)]
    assert len({*gates, *moves}) == len(phases) + 2


def test_the_views_show_things_around_the_player_and_not_the_player():
    def view(x, gate):
        return tiles.read(landmarks(), screen(x, gate=gate)[None])[tiles.TILES :].reshape(4, 16, 16)[0]

    assert not view(70, gate=False).any()
    assert not view(20, gate=True).any()
    assert np.flatnonzero(view(71, gate=True).any(0)).tolist() == [13]  # 20 pixels to the right, in cells of 4


def test_every_pixel_near_the_player_is_seen():
    plain = screen(70)
    for y, x in np.random.default_rng(0).integers([67, 37], [131, 101], (200, 2)):
        dotted = plain.copy()
        dotted[y, x] = 33
        assert tiles.read(landmarks(), dotted[None])[tiles.TILES :].reshape(4, -1)[0].sum() == 1


def test_an_agent_that_was_trained_on_even_rows_goes_on_reading_those():
    known, saved = landmarks(), io.BytesIO()
    np.savez(saved, np.array(known.avatar), known.backgrounds[:, ::2], *known[2:-1])
    older = Landmarks.from_bytes(Landmarks.from_bytes(saved.getvalue()).to_bytes())
    older = Landmarks.of(PLAYER, np.array(walk()), [0] * len(walk()), known=older)
    seen = []
    for y in (100, 101):
        dotted = screen(70)
        dotted[y, 90] = 33
        seen.append(tiles.read(older, dotted[None])[tiles.TILES :].reshape(4, -1)[0].sum())
    assert seen == [1, 0]


def tile_policy():
    torch.manual_seed(0)
    policy = models.PpoPolicy((4, 210, 160), 3, "tiles", recurrent=False, heads="linear", streams=1)
    policy.encoder.landmarks = landmarks()
    return policy


def test_the_encoder_gives_the_same_for_screens_as_for_their_reading_and_keeps_its_landmarks():
    policy, stacks = tile_policy(), np.array([walk()[:4], walk(room=1)[9:13]])
    loaded = models.PpoPolicy(**policy.init_kwargs)
    loaded.load_state_dict(policy.state_dict())
    readings = torch.from_numpy(policy.encoder.read(stacks))
    assert loaded.encoder(torch.from_numpy(stacks)).equal(policy.encoder(readings))
    summed = policy.encoder.table.weight.double()[readings[:, : tiles.TILES].long()].sum(1)
    torch.testing.assert_close(policy.encoder(readings)[:, :64].double(), summed, rtol=1e-5, atol=1e-6)


def test_the_player_doubles_its_logits_and_flattens_them_where_a_game_lingers():
    policy, logits = tile_policy(), np.array([2.0, 0.0, -1.0])
    with torch.no_grad():
        policy.actor[0].weight.zero_()
        policy.actor[0].bias[:] = torch.tensor(logits)
    player, random = policy.player({}, CPU), np.random.default_rng(0)
    assert isinstance(player, TilePlayer)

    def probs(xs, starts=(False, False)):
        return player.act(np.array([screen(x)[None] for x in xs]), np.array(starts), random).preferences

    def softmax(scale):
        return pytest.approx(np.exp(scale * logits) / np.exp(scale * logits).sum(), rel=1e-4)

    for step in range(200):
        standing, walking = probs([40, 10 + abs(step % 280 - 140)])
    assert standing == softmax(2 / (1 + 2**2))
    assert walking == softmax(2)
    assert probs([40, 40], starts=(True, False))[0] == softmax(2)


def test_the_player_waits_for_a_random_time_when_it_is_put_back_at_a_place_again():
    def waits(seed):
        player, random = tile_policy().player({}, CPU), np.random.default_rng(seed)
        xs = [140, 20, 35, 50, 65, 80] + [20] * 40
        decisions = [player.act(screen(x)[None, None], np.array([False]), random) for x in xs]
        return [decision.preferences[0, 0] == 1 for decision in decisions]

    games = np.array([waits(seed) for seed in range(4)])
    assert not games[:, :6].any()
    assert not games[:, -8:].any()
    assert len(set(games.sum(1))) > 2


def test_practice_hands_over_what_the_policy_would_read_in_a_whole_game():
    make_game = functools.partial(envs.make_env, "montezuma_revenge", envs.EnvConfig(sticky_prob=0, frame_size=0))
    game = make_game()
    game.reset(seed=0)
    steps = course.replay(scout.Scout(game, kit(False)), DITHERING)
    known = Landmarks.of(Avatar(*kit(False)[1:3]), np.array([step.obs[-1] for step in steps]), [0] * len(steps))
    curriculum = Curriculum(DITHERING, steps, 0.0)
    env = TilePractice(make_game, RouteConfig(), True)
    env.equip(kit(False)), env.follow(curriculum.course), env.read_by(known)
    env.queue([min(curriculum.deal(20, np.random.default_rng(0)))])
    env.reset(seed=0), game.reset(seed=0)
    screens = [game.step(action)[0] for action in DITHERING[:12]]
    assert screens[-1].shape == (4, 210, 160)
    assert np.array_equal([env.step(action)[0] for action in DITHERING[1:12]][-1], tiles.read(known, screens[-1]))


@pytest.mark.parametrize(
    "setting", [{"frame_size": 44}, {"frame_stack": 5}, {"pad_frames": "on"}, {"frame_size": 0, "frame_stack": 5}]
)
def test_tiles_take_whole_screens_and_a_setting_that_they_would_ignore_takes_convolutions(setting, capsys):
    assert train_route.Config(encoder="tiles").frame_size == 0
    assert train_route.Config(encoder="tiles", **setting).encoder == "small"
    assert "gets the small encoder" in capsys.readouterr().err
    with pytest.raises(UsageError, match="is for Atari games"):
        envs.make_env("CartPole-v1", envs.EnvConfig(frame_size=0))


@pytest.mark.slow
def test_a_run_with_tiles_resumes_exactly_and_its_agent_can_be_watched():
    with stopping_at(1950):
        assert latest(train("run", **TILES, cells="ram")).parts["student"]["curriculum"]
    assert_same_run(train("run", **TILES, cells="ram"), train("unbroken", **TILES, cells="ram", env_processes=2))
    assert points("run")[-1]["eval/route_share"] > 0
    agent = atarilab.load("run")
    assert agent.network.encoder.landmarks.avatar.shades  # RAM tells the cells, and never the policy
    assert agent.values(agent.make_env().reset(seed=0)[0]).shape == (1,)
    enjoy.main(["run", "--record", "game.gif", "--max-seconds", "0.1"])
    assert Path("game.gif").stat().st_size
