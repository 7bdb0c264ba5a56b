"""Scoring a player on whole games."""

from collections.abc import Callable
from typing import Any

import numpy as np

from atarilab.environments import shard
from atarilab.environments.games import Game
from atarilab.environments.vector import EVALUATION, VectorEnv, env_seeds
from atarilab.errors import say
from atarilab.exploration.settings import ReplayBonusConfig
from atarilab.learning.kickstarting import Teacher
from atarilab.playing import maze_maps
from atarilab.playing.players import Player, QPlayer
from atarilab.runs.config import EvaluationConfig
from atarilab.runs.run import Run, Stopped

_TEACHER_GAMES = 8
_SIDE_BY_SIDE = 16


def play(
    player: Player,
    factory: shard.EnvFactory,
    games: int,
    seed: int,
    processes: int = 0,
    go_on: Callable[[], bool] = lambda: True,
    on_game: Callable[[], None] = lambda: None,
) -> list[Game] | None:
    """Plays `games` games in fresh environments. Returns None if `go_on` turned false first.

    Each environment plays a fixed quota to the end: keeping the games that finish first would favour short ones.
    """
    num_envs = min(games, _SIDE_BY_SIDE)
    owed = np.bincount(np.arange(games) % num_envs)
    *seeds, player_seed = env_seeds(seed, num_envs + 1, EVALUATION)
    random = np.random.default_rng(player_seed)
    finished: list[tuple[int, Game]] = []
    with VectorEnv(factory, num_envs, processes) as vector_env:
        obs = vector_env.reset(seeds)
        starts = np.ones(num_envs, bool)
        while owed.any():
            if not go_on():
                return None
            steps = vector_env.step(player.act(obs, starts, random).actions, idle=owed == 0)
            obs = steps.obs
            starts = steps.terminated | steps.truncated
            finished += steps.games
            for index, _ in steps.games:
                owed[index] -= 1
                on_game()
    return [game for _, game in sorted(finished, key=lambda pair: pair[0])]


def _play_and_log(
    run: Run, player: Player, factory: shard.EnvFactory, config: EvaluationConfig, as_episodes: bool
) -> list[Game] | None:
    with run.paused("evaluating"):
        games = play(
            player, factory, config.eval_games, config.seed, config.env_processes, lambda: not run.told_to_stop
        )
    if games is not None:
        run.add_evaluation(games)
        if as_episodes:
            run.scoreboard.recent.clear()  # those of earlier evaluations were played by other policies
            run.add_games((run.step, game) for game in games)
    return games


def evaluate_run(
    run: Run, player: Player, factory: shard.EnvFactory, config: EvaluationConfig, as_episodes: bool = False
) -> bool:
    """A trainer's periodic evaluation, off the run's clock. False if the run was told to stop meanwhile.

    A trainer that plays no whole games of its own logs these `as_episodes` too.
    """
    return _play_and_log(run, player, factory, config, as_episodes) is not None


def score_teacher(teacher: Teacher, run: Run, player: Player, factory: shard.EnvFactory) -> None:
    """Gives the teacher the policy and its best score in a few games, unless the run is stopped meanwhile.

    Every rank plays, or it might give up waiting for the others. All take rank 0's score.
    """
    config = run.config
    played = play(
        player, factory, _TEACHER_GAMES, config.seed, config.env_processes, lambda: run.active and not run.told_to_stop
    )
    if not run.ranks.all(played is not None):
        run.save_if_due()  # where all ranks learn of the stop
        return
    assert played
    teacher.adopt(run.ranks.broadcast(max(game.score for game in played)))
    if run.ranks.rank == 0:
        steps = sum(game.length for game in played)
        say(f"Teacher     scored up to {teacher.best_score:,.0f} in {steps:,} uncounted steps")


def evaluate_if_due(
    run: Run, make_player: Callable[[], Player], factory: shard.EnvFactory, as_episodes: bool = False
) -> list[Game]:
    """Call this before each log point. It returns the games played, and in the maze it draws a Q-network's maps.

    A stop signal ends the run's block at once. The run is saved without the log point, so a resume evaluates again.
    With `as_episodes` these games are the run's only scores, and so there is always an evaluation at the end.
    """
    config: Any = run.config
    evaluates = config.eval_steps or as_episodes
    in_maze = maze_maps.is_maze(config.env)
    if not ((evaluates or in_maze) and run.due(config.eval_steps or config.total_steps)):
        return []
    player = make_player()
    games = _play_and_log(run, player, factory, config, as_episodes) if evaluates else []
    if games is None:
        raise Stopped
    if in_maze and isinstance(player, QPlayer):
        maze_maps.write(run, factory, player.network, player.bonus, ReplayBonusConfig.subset_of(config.values()))
    return games
