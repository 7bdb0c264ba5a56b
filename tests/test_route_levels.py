"""Going on past a level: keeping keys, and following a route whatever a level's bonus came to."""

import functools
import types

import numpy as np
import pytest

from atarilab.logs.route_map import RouteMap
from atarilab.routes import cell_features, course, paths, scout
from atarilab.routes.archive import Archive
from atarilab.routes.cell_features import LEVEL
from atarilab.routes.curriculum import Curriculum
from atarilab.routes.finding import Finder
from atarilab.routes.practice import Outcome, Practice, Start
from atarilab.routes.settings import RouteConfig
from atarilab.routes.shortening import Shortener
from atarilab.routes.tracking import Progress
from test_routes import DOWN_THE_LADDER, LEFT, at, attempt, kit, new_game, search

KEY, TWO_KEYS, SWORD = 0b10, 0b110, 0b100000
IN = bytes([LEFT] * 12)
WITHOUT_A_JEWEL = IN + bytes(170) + DOWN_THE_LADDER
WITH_A_JEWEL = IN + paths.random_actions(np.random.default_rng(2), 300, 18, 0.85)[:160] + bytes(10) + DOWN_THE_LADDER


@functools.cache
def kit_at_the_last_door():
    """A game that begins a few steps before the treasure room of level 1."""
    game = new_game()
    for address, value in {3: 16, 42: 20, 43: 235}.items():
        game.ale.setRAM(address, value)
    return kit(True)._replace(start=game.save_emulator())


def walker():
    return scout.Scout(new_game(), kit_at_the_last_door())


def picks(*areas, cells="ram"):
    """The share of trajectories that start in each area, given as (points, items, scene, the x that it reaches)."""
    archive = Archive(RouteConfig(cells=cells), 18, b"start", 4500)
    for number, (points, items, scene, right) in enumerate(areas):
        places = [at(x, 200, points, scene)._replace(items=items) for x in np.linspace(0, right, 5, dtype=int).tolist()]
        archive.add_route(bytes(5), [course.Step(place, bytes([number]), np.zeros(1)) for place in places])
    plans = archive.plan(2000, np.random.default_rng(0))
    return [sum(plan.state == bytes([number]) for plan in plans) / len(plans) for number in range(len(areas))]


def test_a_way_that_kept_a_key_is_not_ranked_by_the_points_of_one_that_spent_it_and_an_item_counts_four_times():
    assert picks((700, KEY, b"a", 80), (400, TWO_KEYS, b"a", 80)) == pytest.approx([0.2, 0.8], abs=0.03)
    assert picks((700, KEY | SWORD, b"a", 80), (400, TWO_KEYS, b"a", 80)) == pytest.approx([0.5, 0.5], abs=0.03)


def test_an_area_is_left_once_a_richer_one_has_got_as_far():
    richer = (700, KEY, b"a", 80)
    assert picks(richer, (400, KEY, b"a", 80))[1] < 0.01
    assert picks(richer, (400, KEY, b"a", 88))[1] > 0.1
    assert picks(richer, (400, KEY, b"b", 80))[1] > 0.1
    assert picks((700, 0, b"a", 80), (400, 0, b"a", 80), cells="screen")[1] > 0.1


def test_a_new_level_takes_over_the_search():
    assert picks((LEVEL, 0, b"a", 150), (9000, TWO_KEYS | SWORD, b"b", 80)) == [1, 0]


def test_an_archive_of_the_release_loads_with_its_items():
    archive = Archive(RouteConfig(cells="ram"), 18, b"start", 4500)
    archive.add_route(bytes(1), [course.Step(at(8, points=100)._replace(items=KEY), b"", np.zeros(1))])
    state = archive.state_dict()
    archive.load_state_dict(state | {"areas": [(key[:3], *rest) for key, *rest in state["areas"]]})
    assert archive.state_dict() == state


def test_points_count_afresh_in_each_level():
    poor, rich = (course.replay(walker(), route) for route in (WITHOUT_A_JEWEL, WITH_A_JEWEL))
    assert {step.features.points for step in poor} == {0, LEVEL}
    assert {step.features.points for step in rich} == {0, 1000, LEVEL}
    assert cell_features.in_words(LEVEL + 1400) == "1,400 points of level 2"
    assert cell_features.as_metrics("route", LEVEL + 400) == {"route/points": 400, "route/level": 2}
    assert cell_features.as_metrics("route", 400) == {"route/points": 400}


@pytest.mark.parametrize(("route", "played"), [(WITH_A_JEWEL, WITHOUT_A_JEWEL), (WITHOUT_A_JEWEL, WITH_A_JEWEL)])
def test_a_route_is_followed_into_the_next_level_with_any_bonus(route, played):
    steps = course.replay(walker(), route)
    curriculum = Curriculum(route, steps, 0.0, by_heading=True)
    line = curriculum.course
    assert [waypoint.room for waypoint in line.waypoints].count(15) == 1
    env = Practice(functools.partial(new_game, 0.0), RouteConfig(attempt_steps=200), True)
    env.equip(kit_at_the_last_door())
    env.follow(line)
    env.queue([min(curriculum.deal(20, np.random.default_rng(0)))])
    env.reset(seed=0)
    attempt(env, played[1:])
    assert env.report()[0] == [Outcome(0, line.end, False)]
    assert env.state_dict()["attempt"]["points"] == LEVEL
    stages = RouteMap.of(None, curriculum, {}, []).stages
    assert [stages[0].standing, stages[-1].standing] == ["0 points", "0 points of level 2"]


@pytest.mark.parametrize(("exact", "outcomes", "pay"), [(False, [], 0.5), (True, [(True, "strayed")], -0.2)])
def test_points_that_the_route_never_has_can_fail_an_attempt_unpaid(exact, outcomes, pay):
    route = IN + bytes(20)  # it ends before the level does, so the treasure room is a room like any other
    curriculum = Curriculum(route, course.replay(walker(), route), 0.0)
    config = RouteConfig(exact_points=exact, attempt_steps=200, patience=200)
    env = Practice(functools.partial(new_game, 0.0), config, True)
    env.equip(kit_at_the_last_door())
    env.follow(course.Course([*curriculum.course.waypoints, at(0, points=5000, scene=b"zz")]))
    env.queue([min(curriculum.deal(20, np.random.default_rng(0)))])
    env.reset(seed=0)
    scores = [step.features.points for step in course.replay(walker(), WITH_A_JEWEL)]
    rewards = [env.step(action)[1] for action in WITH_A_JEWEL[1 : scores.index(1000) + 1]]
    assert [outcome[2:] for outcome in env.report()[0]] == outcomes
    assert rewards[-1] == pytest.approx(pay, abs=0.12)


@pytest.mark.slow
def test_a_search_ends_at_a_new_level_and_a_later_one_reports_the_level_that_it_is_on(monkeypatch, capsys):
    monkeypatch.setattr(scout, "equip", lambda *_: (kit_at_the_last_door(), 0))
    config = RouteConfig(cells="ram", search_steps=50_000, shorten_steps=0, practice_steps=1)
    env = Practice(new_game, config, True)
    pool = types.SimpleNamespace(
        num_envs=1, num_actions=18, call=lambda name, shares: [getattr(env, name)(*share) for share in shares]
    )
    finder = Finder(config, new_game(), pool, np.random.default_rng(0))
    steps = 0
    while not finder.done:
        steps += finder.play_round()
    assert steps < 10_000
    assert "found: 0 points of level 2" in capsys.readouterr().out
    assert finder.metrics()["search/level"] == finder.metrics()["route/level"] == 2
    finder.search_again(frontier=2)
    assert (finder.metrics()["search/level"], finder.metrics()["route/level"]) == (1, 2)
    assert "level" not in finder.summary()


def test_a_later_shortening_does_not_cross_the_treasure_room_again():
    steps = course.replay(walker(), WITHOUT_A_JEWEL)
    kept = [step.features.level for step in steps].index(1) + 1
    for plan in Shortener(RouteConfig(), 18, WITHOUT_A_JEWEL, steps, kept).plan(4, np.random.default_rng(0)):
        assert plan.points == LEVEL


def test_a_whole_game_is_tracked_into_the_next_level_though_it_left_the_last_room_by_a_side():
    route = [at(0, scene=b"a"), at(5, scene=b"b"), *(at(5 * i, 50, LEVEL, b"c") for i in range(20))]
    route.append(at(100, 50, LEVEL + 100, b"c"))
    progress = Progress(course.Course(route))
    for features in [route[0], at(5, points=1000, scene=b"b"), at(150, points=2000, scene=b"b"), at(70, 0, 2000, b"b")]:
        progress.add(features, died=False)
    assert progress.waypoint == 1
    for features in route[2:12]:
        progress.add(features, died=False)
    assert progress.waypoint == 11


@pytest.mark.slow
def test_the_search_and_the_shortening_get_through_a_level_s_end():
    game, random = walker(), np.random.default_rng(0)
    archive = Archive(RouteConfig(cells="ram"), 18, game.start, 4500)
    search(archive, game, rounds=5)
    assert archive.metrics()["search/level"] == 2
    route = IN[:2] + bytes(9) + WITH_A_JEWEL[2:]
    shortener = Shortener(RouteConfig(shorten_steps=20_000), 18, route, course.replay(game, route))
    while not shortener.done:
        plans = shortener.plan(4, random)
        shortener.absorb(plans, game.travel(plans, shortener.grain))
    assert shortener.reached_end
    assert len(shortener.best()) < len(route)
    assert course.replay(game, shortener.best())[-1].features.level == 1


@pytest.mark.parametrize(
    ("reached", "whole", "expected"),
    [(LEVEL, LEVEL + 900, LEVEL + 900), (LEVEL + 500, LEVEL + 900, LEVEL + 500), (LEVEL, 2 * LEVEL, 2 * LEVEL)],
)
def test_an_unfinished_shortening_keeps_every_level_and_half_of_the_last_one_s_points(reached, whole, expected):
    route = [at(5 * i, points=points, scene=bytes([i])) for i, points in enumerate([0, 0, reached, reached, whole])]
    shortener = Shortener(RouteConfig(), 18, bytes(5), [course.Step(place, b"", np.zeros(1)) for place in route])
    state = shortener.state_dict()
    way = 2, 3.0, (1, 3), b"", reached, 0
    branches = [*state["paths"]["branches"], (*paths.ROOT, bytes(3))]
    shortener.load_state_dict(state | {"ways": [*state["ways"], way], "paths": {"branches": branches}})
    assert shortener.points == expected


def test_the_stages_and_the_sweep_of_a_release_run_load_past_a_level_s_end():
    steps = course.replay(walker(), WITH_A_JEWEL)
    as_released = course.Course.of(steps, with_finales=False)
    last = as_released.end - 1
    assert last > course.Course.of(steps).end
    step = steps[as_released.indices[last]]
    stages = len(as_released.indices[8:-1:8]) + 1
    own = [[] for _ in range(stages)]
    own[last // 8].append(tuple(Start.of(last, 1000, step.state, 0, step.obs)))
    curriculum = Curriculum(WITH_A_JEWEL, steps, 1.0)
    curriculum.load_state_dict({"own": own, "failures": [0.5] * stages, "tries": [4.0] * stages})
    assert Start(*curriculum.state_dict()["own"][last // 8][0]).points == LEVEL
    shortener = Shortener(RouteConfig(), 18, WITH_A_JEWEL, steps)
    ways = [(last, 9.0, (0, 1), step.state, 1000, 0)]
    shortener.load_state_dict({"ways": ways, "paths": shortener.state_dict()["paths"], "sweep": [last, 0, 0]})
    resumed = Shortener(RouteConfig(), 18, WITH_A_JEWEL, steps)
    resumed.load_state_dict(shortener.state_dict())
    assert {plan.points for plan in resumed.plan(4, np.random.default_rng(0))} == {LEVEL}
