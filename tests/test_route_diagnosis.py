"""Where a policy fails along its route, and how the report shows it."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import envs
from atarilab.analysis import report
from atarilab.environments import rooms
from atarilab.logs import pyramid
from atarilab.logs.route_map import RouteMap, Stage
from atarilab.opencv import cv2
from atarilab.routes import course, twins
from atarilab.routes.curriculum import Curriculum
from atarilab.routes.practice import STAGE, Outcome
from atarilab.routes.tracking import Progress, TrackedGame
from support import points
from test_route_training import train
from test_routes import DOWN, DOWN_THE_LADDER, LEFT, NOOP, RIGHT, at, attempt, kit, new_scout, practising

TO_THE_BELT_S_END = DOWN_THE_LADDER + bytes([RIGHT] * 4)


@pytest.mark.parametrize(
    ("actions", "cause"),
    [
        ([NOOP] * 30, "stalled"),
        ([LEFT] * 30, "died"),  # off the ledge
        ([DOWN] * 30, "strayed"),  # this route stays at the top
    ],
)
def test_a_failure_has_its_cause(actions, cause):
    env, _ = practising(bytes([NOOP, 11, 11, 11, 11, 11, 11, 11, 11]), patience=20)  # a leap to the right
    attempt(env, actions)
    assert [outcome.cause for outcome in env.report()[0]] == [cause]


def test_each_stage_has_the_shares_of_a_naive_count():
    steps = [course.Step(at(5 * i), b"", np.zeros(1)) for i in range(5 * STAGE)]
    curriculum = Curriculum(bytes(len(steps)), steps, 0.0)
    random = np.random.default_rng(0)
    endings = [[] for _ in range(5)]
    for _ in range(200):
        first, last = sorted(random.integers(4 * STAGE, size=2).tolist())
        cause = str(random.choice(["died", "stalled", "strayed", ""]))  # the last is cut off by the attempt's limit
        curriculum.absorb([Outcome(first, last, bool(cause), cause)], [])
        for stage in range(first // STAGE, last // STAGE):
            endings[stage].append("passed")
        if cause:
            endings[last // STAGE].append(cause)
    for rates, seen in zip(curriculum.cause_rates, endings[:4], strict=False):
        weights = 0.95 ** np.arange(len(seen))[::-1]
        expected = [np.average(np.equal(seen, cause), weights=weights) for cause in ("died", "stalled", "strayed")]
        assert rates == pytest.approx(expected)
    assert curriculum.cause_rates[4].tolist() == [0, 0, 0]
    older = {key: value for key, value in curriculum.state_dict().items() if key != "endings"}
    curriculum.load_state_dict(older)
    assert not curriculum.cause_rates.any()


def furthest(route, walk, deaths=()):
    progress = Progress(course.Course(route))
    for index, features in enumerate(walk):
        progress.add(features, died=index in deaths)
    return progress.waypoint


def test_a_game_is_followed_through_a_lost_life_and_a_short_cut():
    first_room = [at(x) for x in range(5, 160, 5)]
    route = first_room + [features._replace(column=1) for features in first_room]
    assert furthest(route, first_room + first_room[:10]) == len(first_room) + 9
    reborn = first_room + first_room[:10]  # put back at the left edge, which is no way into the next room
    assert furthest(route, reborn, deaths={len(first_room) - 1}) == len(first_room) - 2
    far = [at(x, y, points=100 * (y > 0) + 100 * (y > 10)) for y in (0, 10, 20) for x in range(5, 300, 5)]
    assert far[furthest(far, [far[0], at(50, 10, points=100)])] == at(50, 10, points=100)
    assert furthest(far, [far[0], at(250)]) == 0  # a glimpse of a later stretch


def test_a_tracked_game_is_the_same_game_with_its_waypoint():
    route = course.Course([step.features for step in course.replay(new_scout(), TO_THE_BELT_S_END)])
    make_game = functools.partial(envs.make_env, "montezuma_revenge", envs.EnvConfig(max_episode_steps=30))
    ends = []
    for env in (TrackedGame(make_game, kit(False), route), make_game()):
        env.reset(seed=0)
        for actions in (TO_THE_BELT_S_END.ljust(30, bytes([NOOP])), bytes(30)):
            ends.append([env.step(action) for action in actions][-1][4]["game"])
            env.reset()
    assert [game.waypoint for game in ends] == [route.end, 0, None, None]
    assert [game._replace(waypoint=None) for game in ends[:2]] == ends[2:]


def test_twins_are_places_that_look_alike_and_are_left_in_other_ways():
    there = [at(5 * i) for i in range(30)]
    back = [features._replace(points=100) for features in reversed(there)]
    again = [features._replace(points=100, column=1) for features in there]
    plain = np.zeros((10, 10), np.uint8)
    found = twins.find(course.Course(there + back), [plain] * 60)
    assert found[10] == 49
    assert found[49] == 10
    assert 28 not in found  # that is just the turn
    assert not twins.find(course.Course(there + back), [plain] * 30 + [plain + 100] * 30)
    assert not twins.find(course.Course(there + again), [plain] * 60)


def stage(**fields):
    usual = {"points": 0, "room": 1, "died": 0.0, "stalled": 0.0, "strayed": 0.0, "games_ended": 0, "twin": None}
    return Stage(**usual | {"places": []} | fields)


def test_the_pyramid_is_red_where_attempts_fail():
    safe, deadly = ([rooms.place(1, x, y) for x in (20, 60)] for y in (240, 160))
    black = cv2.imencode(".png", np.zeros((210, 160, 3), np.uint8))[1].tobytes()
    png = pyramid.draw_route(RouteMap([stage(places=safe), stage(places=deadly, died=0.9)], 0, {1: black}))
    picture = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    tile = picture[6:326, 332:652]  # beside room 0
    assert [tuple(tile[pyramid.pixel(places[0])]) for places in (safe, deadly)] == [(90, 200, 255), (255, 60, 60)]


@pytest.mark.slow
def test_a_run_maps_its_route_and_the_report_names_the_stage_at_which_games_end(capsys):
    run = train("run", eval_games=2)
    mapped = RouteMap.read(run)
    assert mapped.games == 2
    assert all(one.places[-1] == other.places[0] for one, other in itertools.pairwise(mapped.stages))
    assert any(one.failure_rate for one in mapped.stages)
    assert (points(run)[-1]["eval/route_share"] == 1) == (mapped.games_through()[-1] == 2)
    stages = [stage(games_ended=1), stage(points=400, died=0.5, strayed=0.25, games_ended=6, twin=0), stage()]
    RouteMap(stages, 10, mapped.pictures).write(run)
    assert RouteMap.read(run).games_through() == [9, 3, 3]
    report.main(["run"])
    said = capsys.readouterr().out
    assert "Games end at stage 1 of 3. 6 of the last 10 games got no further. It lies in room 1, after 400" in said
    assert "50% die, 0% stall and 25% stray. It looks like stage 0" in said
    assert "the route on the pyramid" in Path("run/report.html").read_text()
    Path("run/route.json").write_text(json.dumps({"games": 1}))
    report.main(["run"])
    assert "route.json is damaged" in capsys.readouterr().err
