"""The parts of train_route.py: seeing the player, the archive, the course, shortening, practice and the curriculum."""

import collections
import dataclasses
import functools
import itertools

import numpy as np
import pytest

import envs
from atarilab.environments import rooms
from atarilab.routes import avatar, cell_features, course, paths, scout
from atarilab.routes.archive import Archive
from atarilab.routes.curriculum import Curriculum
from atarilab.routes.following import Follower
from atarilab.routes.practice import NEW_GAME, STAGE, Outcome, Practice
from atarilab.routes.settings import RouteConfig
from atarilab.routes.shortening import Shortener

NOOP, UP, RIGHT, LEFT, DOWN = 0, 2, 3, 4, 5
DOWN_THE_LADDER = bytes([DOWN] * 14)
DITHERING = bytes([NOOP] * 6 + [DOWN] * 4 + [UP] * 6 + [NOOP] * 5 + [DOWN] * 5 + [NOOP] * 4 + [DOWN] * 7)
OFF_THE_LEDGE = bytes([LEFT] * 30)


def new_game(sticky=0.25):
    game = envs.make_env("montezuma_revenge", envs.EnvConfig(sticky_prob=sticky))
    game.reset(seed=0)
    return game


@functools.cache
def kit(ram):
    return scout.equip(new_game(), ram, np.random.default_rng(0))[0]


def new_scout(ram=False):
    return scout.Scout(new_game(), kit(ram))


def search(archive, walker, rounds, count=12):
    random = np.random.default_rng(0)
    for _ in range(rounds):
        plans = archive.plan(count, random)
        archive.absorb(plans, walker.travel(plans, archive.grain))


def at(x, y=0, points=0, scene=b"a"):
    return cell_features.CellFeatures(points, 0, scene, x, y, None)


@pytest.mark.slow
def test_the_player_is_found_on_the_screen_where_ram_says_it_is():
    walker, random, offsets = new_scout(), np.random.default_rng(1), []
    for _ in range(12):
        for features in walker.walk(scout.Plan(walker.start, 0, paths.random_actions(random, 60, 18, 0.85))):
            _, _, x, y, _ = rooms.whereabouts(walker.game.ale)
            offsets.append((features.x - x, features.y + y))  # RAM's y points up
    near = np.abs(offsets - np.median(offsets, 0)).max(1) <= 5  # the sprite's centre moves with its pose
    assert len(near) > 200
    assert near.mean() > 0.98


def test_the_player_is_what_the_action_moves_not_what_else_moves_or_shares_its_shade():
    def screen(player, enemy):
        picture = np.zeros((210, 160), np.uint8)
        picture[:, :12] = picture[100:106, player : player + 4] = 90  # a wall, and the player
        picture[50:56, enemy : enemy + 4] = 200
        return picture

    found = avatar.recognise([(screen(40 + t, 30 + 9 * t), screen(50 + t, 30 + 9 * t)) for t in range(5)])
    assert found == avatar.Avatar((90,), (24,))
    assert found.find(screen(120, 20)) == (121, 102)
    assert found.find(np.zeros((210, 160), np.uint8)) is None
    assert avatar.recognise([(screen(40, 30), screen(40, 30))]) == avatar.Avatar()


def test_screen_cells_read_no_ram_and_fall_back_on_the_picture():
    game = new_game()
    game.ale = None
    seen = cell_features.see_screen(game, 0, avatar.Avatar(*kit(False)[1:3]))
    blind = cell_features.see_screen(game, 0, avatar.Avatar())
    assert (seen.has_position, blind.has_position) == (True, False)
    game.screen[:100] = 255
    assert cell_features.see_screen(game, 0, avatar.Avatar()).spot(8) != blind.spot(8)


def test_a_scene_survives_moving_sprites_but_not_a_new_room():
    walker, scenes = new_scout(), cell_features.Scenes()
    seen = list(walker.walk(scout.Plan(walker.start, 0, DITHERING)))
    assert len({features.scene for features in seen}) > 10
    assert {scenes.number(features.scene) for features in seen} == {0}
    assert scenes.number(seen[0].scene[::-1]) == 1


def test_an_animation_is_one_scene_but_a_like_room_that_was_not_walked_into_is_another():
    def picture(first, last):
        return bytes(first) + b"x" * (last - first) + bytes(100 - last)

    scenes = cell_features.Scenes()
    assert scenes.number(picture(0, 0)) == 0
    assert scenes.number(picture(0, 8), walked_from=0) == 0
    assert scenes.number(picture(0, 24), walked_from=0) == 2  # likeness is to the first picture, so it cannot drift
    assert scenes.number(picture(50, 58)) == 3
    (loaded := cell_features.Scenes()).load_state_dict(scenes.state_dict())
    assert (loaded.number(picture(0, 9)), len(loaded)) == (0, 3)
    assert loaded.number(picture(0, 0), walked_from=3) == loaded.number(picture(50, 58)) == 0


def test_only_leaving_by_one_side_and_coming_in_by_the_other_changes_the_column():
    unseen = 10**6
    bearing, columns = cell_features.Bearing(), []
    for x in (150, 155, unseen, 5, 60, 150, 70, 152, 4, 153):
        columns.append((bearing := bearing.after(at(x))).column)
    assert columns == [0, 0, 0, 1, 1, 1, 1, 1, 2, 1]


@pytest.mark.slow
def test_the_columns_of_cells_are_the_rooms_of_pitfall_which_look_alike():
    game = envs.make_env("pitfall")
    game.reset(seed=0)
    walker = scout.Scout(game, scout.equip(game, False, np.random.default_rng(0))[0])
    archive = Archive(RouteConfig(), 18, walker.start, 4500)
    search(archive, walker, 16)
    rooms_by_column = collections.defaultdict(set)
    for (_, _, column, _), _, cells in archive.state_dict()["areas"]:
        for spot, _, _, saved, *_ in cells:
            if 0 < spot[3] < 17:  # seen above ground: a tunnel skips rooms
                walker.restore(saved)
                rooms_by_column[column].add(game.room())
    assert {len(found) for found in rooms_by_column.values()} == {1}
    assert len(set.union(*rooms_by_column.values())) == len(rooms_by_column) > 1


@pytest.mark.parametrize("seed", range(3))
def test_paths_give_back_what_was_added(seed):
    random, tree, known = np.random.default_rng(seed), paths.Paths(), {paths.ROOT: b""}
    for _ in range(40):
        parent, actions = list(known)[random.integers(len(known))], paths.random_actions(random, 9, 18, 0.5)
        count = int(random.integers(1, 10))
        known[tree.branch(parent, actions), count] = known[parent] + actions[:count]
    assert {path: tree.actions(path) for path in known} == known


def test_random_actions_repeat_as_often_as_asked():
    actions = np.frombuffer(paths.random_actions(np.random.default_rng(0), 50_000, 18, 0.85), np.uint8)
    assert (np.diff(actions) == 0).mean() == pytest.approx(0.85 + 0.15 / 18, abs=0.01)
    assert set(actions) == set(range(18))


def test_a_trajectory_ends_at_a_lost_life_and_keeps_nothing_from_the_fall():
    walker = new_scout(ram=True)
    (trajectory,) = walker.travel([scout.Plan(walker.start, 0, OFF_THE_LEDGE)], 1)
    assert walker.game.ale.lives() == 5
    assert trajectory.steps < len(OFF_THE_LEDGE)
    assert all(find.steps < trajectory.steps - scout.SURVIVAL for find in trajectory.finds)


@pytest.mark.slow
@pytest.mark.parametrize("ram", [False, True])
def test_every_cell_s_path_leads_to_its_state_and_is_no_longer_than_the_cap(ram):
    walker = new_scout(ram)
    archive = Archive(RouteConfig(), 18, walker.start, 70)
    search(archive, walker, 6)
    state, tree = archive.state_dict(), paths.Paths()
    tree.load_state_dict(state["paths"])
    cells = [cell for _, _, cells in state["areas"] for cell in cells if cell[1]]
    assert len(cells) > 30
    assert archive.metrics()["search/rooms"] == 1
    for spot, length, path, saved, *_ in cells[::4]:
        end = course.replay(walker, actions := tree.actions(path))[-1]
        assert (len(actions), end.features.spot(8)) == (length, spot)
        assert length <= 70
        ram_after_replay = walker.game.ale.getRAM()
        walker.restore(saved)
        assert (walker.game.ale.getRAM() == ram_after_replay).all()


def test_half_of_the_trajectories_start_at_an_obstacle_and_some_wait_first():
    archive, random = Archive(RouteConfig(), 18, b"start", 4500), np.random.default_rng(0)
    (plan,) = archive.plan(1, random)
    corridors = [(b"a", range(0, 160, 8)), (b"b", range(152, 71, -8))]  # something stops the player in the second
    seen = [at(x, 100 * (scene == b"b"), scene=scene) for scene, xs in corridors for x in xs]
    finds = [scout.Find(n, s, b"%s %d" % (s.scene, s.x), cell_features.Bearing(0, s.x)) for n, s in enumerate(seen, 1)]
    archive.absorb([plan], [scout.Trajectory(64, finds)])
    plans = archive.plan(400, random)
    assert {plan.state for plan in plans[:200]} == {b"b 72", b"b 80", b"b 88"}
    assert len({plan.state for plan in plans[200:]}) > 25
    assert np.mean([plan.actions.startswith(bytes(16)) for plan in plans]) == pytest.approx(0.2, abs=0.06)


def test_a_replayed_route_shows_what_a_game_without_sticky_actions_shows():
    game = new_game(sticky=0.0)
    expected = [game.step(action)[0] for action in DITHERING]
    assert np.array_equal([step.obs for step in course.replay(new_scout(), DITHERING)][3:], expected[3:])


def test_the_course_drops_pauses_and_loops():
    xs = [0, 0, 4, 8, 12, 8, 4, 4, 16, 20]
    assert course.Course([at(x) for x in xs]).indices == [1, 7, 8, 9]
    with_a_key = [at(0), at(8), at(16, points=100), at(8, points=100), at(0, points=100)]
    assert course.Course(with_a_key).indices == [0, 1, 2, 3, 4]


def test_screens_that_look_alike_are_a_loop_only_if_the_player_turned_back():
    assert course.Course([at(x) for x in (100, 150, 0, 50, 100, 120)]).end == 5
    assert course.Course([at(x) for x in (100, 150, 0, 150, 100, 80)]).indices == [4, 5]


def test_progress_never_falls_and_needs_the_same_points_and_scene():
    line = course.Course([*(at(5 * i) for i in range(60)), at(300, points=100)])
    assert [line.advance(3, at(x)) for x in (26, 5, 15)] == [5, 3, 3]
    assert line.advance(3, at(25, y=9)) == line.advance(3, at(25, scene=b"b")) == line.advance(3, at(25, points=1)) == 3
    assert line.advance(3, at(25)._replace(column=1)) == 3  # the same spot of a room that looks alike
    assert line.advance(3, at(250)) == 3  # too far ahead
    assert line.advance(3, at(0, points=100)) == line.end == 60


@pytest.mark.slow
def test_shortening_cuts_the_dithering_and_keeps_the_end():
    walker = new_scout()
    steps = course.replay(walker, DITHERING)
    shortener, random = Shortener(RouteConfig(), 18, DITHERING, steps), np.random.default_rng(0)
    while not shortener.done:
        plans = shortener.plan(16, random)
        shortener.absorb(plans, walker.travel(plans, shortener.grain))
    before, after = steps[-1].features, course.replay(walker, shortener.best())[-1].features
    assert len(shortener.best()) <= len(DOWN_THE_LADDER) + 2
    assert max(abs(before.x - after.x), abs(before.y - after.y)) <= course.GRAIN


def practising(route=DOWN_THE_LADDER + bytes([RIGHT] * 4), sticky=0.0, **settings):
    config = dataclasses.replace(RouteConfig(progress_reward=1, recovery=0, failure_cost=0), **settings)
    curriculum = Curriculum(route, course.replay(new_scout(), route), 0.0)
    env = Practice(functools.partial(new_game, sticky), config, True)
    env.equip(kit(False))
    env.follow(curriculum.course)
    env.queue([min(curriculum.deal(20, np.random.default_rng(0)))])
    env.reset(seed=0)
    return env, curriculum.course.end


def attempt(env, actions):
    rewards = []
    for action in actions:
        _, reward, terminated, truncated, info = env.step(action)
        rewards.append(reward)
        assert "game" not in info
        if terminated or truncated:
            return rewards, terminated
    raise AssertionError("it did not end")


def test_the_pay_adds_up_to_the_way_made_however_the_player_dithers():
    env, end = practising()
    rewards, terminated = attempt(env, DITHERING + bytes([DOWN] * 3 + [RIGHT] * 9))
    assert (sum(rewards), terminated) == (pytest.approx(end, abs=0.5), True)
    assert min(rewards) < -0.5  # going back costs what going on pays
    assert env.report()[0] == [Outcome(0, end, False)]


@pytest.mark.slow
def test_an_attempt_fails_when_patience_runs_out_and_is_cut_at_its_limit():
    env, _ = practising(patience=7)
    assert attempt(env, itertools.repeat(NOOP)) == ([0] * 7, True)
    assert env.report()[0] == [Outcome(0, 0, True, "stalled")]
    env, _ = practising(attempt_steps=5)
    assert attempt(env, itertools.repeat(NOOP)) == ([0] * 5, False)
    assert env.report()[0] == [Outcome(0, 0, False)]


def test_a_wait_that_the_route_makes_too_is_no_failure():
    env, end = practising(route := bytes(20) + DOWN_THE_LADDER, patience=5, attempt_steps=25 + len(DOWN_THE_LADDER))
    assert sum(attempt(env, route[1:])[0]) == end


def test_shortening_keeps_to_its_budget():
    steps = [course.Step(at(5 * i), b"", np.zeros(1)) for i in range(4000)]
    shortener, rounds = Shortener(RouteConfig(shorten_steps=1000), 18, bytes(len(steps)), steps), 0
    while not shortener.done:
        shortener.absorb(shortener.plan(1, np.random.default_rng(0)), [scout.Trajectory(100, [])])
        rounds += 1
    assert rounds == 10
    assert (shortener.reached_end, len(shortener.best())) == (False, 4000)


@pytest.mark.parametrize(("whole", "expected"), [(200, (100, 6)), (201, (201, 40))])
def test_an_unfinished_shortening_ends_at_its_last_points_unless_that_loses_most(whole, expected):
    route = [at(5 * i, points=whole if i == 39 else 100 * (i >= 10)) for i in range(40)]
    steps = [course.Step(features, b"", np.zeros(1)) for features in route]
    shortener = Shortener(RouteConfig(shorten_steps=30), 18, bytes(40), steps)
    finds = [scout.Find(n, route[2 * n], b"", cell_features.Bearing()) for n in range(1, 9)]  # twice as fast
    shortener.absorb(shortener.plan(1, np.random.default_rng(0)), [scout.Trajectory(32, finds)])
    assert shortener.done
    assert (shortener.points, len(shortener.best())) == expected


def test_shortening_outlasts_a_freeze_that_is_longer_than_its_trajectories():
    route = [at(5 * min(i, 10) + 5 * max(i - 160, 0), points=100 * (i == 169)) for i in range(170)]
    steps = [course.Step(features, bytes([i]), np.zeros(1)) for i, features in enumerate(route)]
    shortener, random = Shortener(RouteConfig(), 18, bytes(170), steps), np.random.default_rng(0)

    def travel(plan):  # the game takes no notice of the actions
        times = range(plan.state[0] + 1, min(plan.state[0] + len(plan.actions) - scout.SURVIVAL, 169) + 1)
        finds = [scout.Find(n, route[t], bytes([t]), cell_features.Bearing()) for n, t in enumerate(times, 1)]
        return scout.Trajectory(len(plan.actions), finds)

    while not shortener.done:
        plans = shortener.plan(8, random)
        shortener.absorb(plans, [travel(plan) for plan in plans])
    assert (shortener.reached_end, shortener.points) == (True, 100)


def test_a_route_that_ends_where_it_began_is_left_as_found():
    steps = [course.Step(at(x), b"", np.zeros(1)) for x in (0, 5, 10, 5, 0)]
    assert Shortener(RouteConfig(), 18, bytes(5), steps).best() == bytes(5)


def test_a_waypoint_where_the_player_is_unseen_remembers_where_it_was():
    line = course.Course([at(150), at(155), at(10**6), at(3)._replace(column=1)])
    assert line.bearings[2].after(at(3)) == line.bearings[3] == (1, 3)


def test_practice_counts_the_screens_crossed_and_pays_only_on_the_route_s_own(monkeypatch):
    env, _ = practising()
    seen = [at(150), at(155), at(3), at(8), at(13)]
    env.follow(course.Course([features._replace(column=int(features.x < 99)) for features in seen]))
    for walk, paid in (([155, 3, 8], True), ([110, 60, 8], False)):
        env.reset()
        monkeypatch.setattr(env._scout, "see", lambda _, xs=iter(walk): at(next(xs)))  # noqa: B008
        assert (sum(env.step(NOOP)[1] for _ in walk) > 2) == paid


@pytest.mark.slow
def test_a_restore_is_the_same_in_a_game_that_has_not_been_played():
    game, actions = envs.make_env("qbert"), paths.random_actions(np.random.default_rng(0), 250, 6, 0.85)
    game.reset(seed=0)
    start, ends = game.save_emulator(), []
    for _ in range(2):
        game.restore(start)
        ends.append(([game.play(action, 0.0) for action in actions], game.ale.getRAM().tolist()))
    assert ends[0] == ends[1]


@pytest.mark.parametrize(("earned", "taken_back"), [([1, 0, 1], 0), ([1, 9, 1], 8)])
def test_a_lost_life_takes_back_what_a_leap_gained_and_points_are_paid_clipped(monkeypatch, earned, taken_back):
    env, _ = practising(points_reward=0.5, failure_cost=2)
    game = env._game
    play, points, ways = game.play, iter([0, 0, 0, -100]), iter(earned)
    monkeypatch.setattr(game, "play", lambda *args: play(*args) + next(points))
    monkeypatch.setattr(env._follower, "move", lambda *_: next(ways))
    assert [env.step(DOWN)[1] for _ in range(3)] == earned
    env._attempt.lives += 1  # so that the next step seems to cost one
    assert env.step(DOWN)[1:3] == (-taken_back - 2 - 0.5, True)


def test_a_jump_past_a_rope_is_no_loop_if_the_route_comes_back_another_way():
    route = [at(x) for x in (0, 5, 10, 15, 20, 15, 10)] + [at(10, y) for y in (5, 10)]
    assert course.Course(route).indices == [0, 1, 6, 7, 8]
    line = course.Course(route, by_heading=True)
    assert line.indices == list(range(9))
    assert [line.nearest(at(10), before, around=4) for before in ((5, 0), (15, 0))] == [(2, 0), (6, 0)]
    twice = [at(x) for x in (0, 5, 10, 5, 0, 5, 10, 15)]
    assert course.Course(twice, by_heading=True).indices == [0, 5, 6, 7]


def test_a_new_life_is_followed_along_a_stretch_from_before_its_last_points():
    line = course.Course([at(5 * i, points=100 * (i >= 20)) for i in range(30)])
    follower = Follower(progress=25, position=(125, 0))
    assert follower.lose_life(line)
    assert [follower.move(line, at(x, points=100)) for x in (10, 15, 20)] == [0, 1 + 5 / 8, 1]
    assert follower.at == 4


def test_pauses_are_forced_where_attempts_die_and_count_as_no_failure():
    for danger in (0.0, 1.0):
        env, _ = practising(pauses=1, patience=3)
        env.queue(env._starts, [danger])
        forced = list(itertools.takewhile(lambda wait, env=env: wait and env.step(NOOP), iter(env.must_wait, None)))
        assert (len(forced) > 3) == bool(danger)
        attempt(env, itertools.repeat(NOOP))
        assert [outcome.failed for outcome in env.report()[0]] == [not danger]


def test_recovery_goes_on_from_a_lost_life():
    env, _ = practising(DOWN_THE_LADDER + bytes([LEFT] * 2), recovery=1)
    rewards, _ = attempt(env, [DOWN] * 9 + [NOOP] + [11] * 60)  # down, then leaps to the right
    assert env.report()[0][0].failed
    env.reset()
    rewards, _ = attempt(env, itertools.repeat(DOWN))
    assert env.state_dict()["attempt"]["lives"] == 5
    assert sum(rewards) >= 7  # the ladder pays again
    outcomes, reached = env.report()
    assert (outcomes, [start.progress for start in reached if start.new_life]) == ([], [1])


def test_practice_has_the_protocol_s_sticky_actions():
    env, _ = practising(sticky=1.0, patience=30)
    assert sum(attempt(env, itertools.repeat(UP))[0]) > 3  # the route's first action is held for ever


def test_practice_includes_the_game_s_own_first_step():
    env, _ = practising()
    steps = course.replay(new_scout(), DOWN_THE_LADDER)
    assert NEW_GAME in Curriculum(DOWN_THE_LADDER, steps, 0.75).deal(20, np.random.default_rng(0))
    env.queue([NEW_GAME])
    assert np.array_equal(env.reset(seed=0)[0], new_game().reset(seed=0)[0])


def test_starts_gather_before_the_stage_that_fails():
    steps = [course.Step(at(5 * i), b"", np.zeros(1)) for i in range(30 * STAGE)]
    curriculum, random = Curriculum(bytes(len(steps)), steps, 1.0), np.random.default_rng(0)
    curriculum.absorb([Outcome(0, 20 * STAGE + 3, True), Outcome(21 * STAGE, len(steps) - 1, False)] * 100, [])
    assert curriculum.failure_rates.round(2).tolist() == [0] * 20 + [1] + [0] * 9
    assert curriculum.metrics()["practice/reach"] == pytest.approx(20 / 30, abs=0.01)
    starts = curriculum.deal(2000, random)
    stages = np.array([start.progress // STAGE for start in starts])
    assert ((stages >= 16) & (stages <= 20)).mean() > 0.65
    assert len(set(stages)) > 20
    own = starts[0]._replace(progress=20 * STAGE + 1, emulator=b"own")
    curriculum.absorb([], [own])
    never = Curriculum(bytes(len(steps)), steps, 0.0)
    never.absorb([], [own])
    assert own not in never.deal(500, random)
    assert {start for start in curriculum.deal(200, random) if start.progress // STAGE == 20} == {own}
