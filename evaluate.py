"""Score a trained agent on whole games, played side by side. Given a folder of runs, score them all."""

import contextlib
import dataclasses
import json
import math
import shlex
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

import utils  # before torch

# isort: split
import tyro

import envs
import models
from atarilab.analysis import intervals, records, references
from atarilab.config import flags
from atarilab.config.settings import Count, Range, Settings, Switch
from atarilab.environments import games
from atarilab.errors import RunError, UsageError, exit_status
from atarilab.exploration import optimism
from atarilab.exploration.settings import ReplayBonusConfig
from atarilab.kernels import switch
from atarilab.logs import final_scores, progress, reading
from atarilab.playing import evaluation
from atarilab.runs import folder
from atarilab.runs.checkpoints import Checkpoint
from atarilab.runs.config import MOST_GAMES, privileges
from atarilab.storage import files

PROTOCOLS: dict[str, dict[str, Any]] = {
    "training": {},
    "sticky": {"sticky_prob": 0.25, "noop_max": 0, "max_episode_steps": 27_000},
    "noop": {"sticky_prob": 0.0, "noop_max": 30, "max_episode_steps": 27_000},
}
_CHANGE_THE_SCORE = ("episodes", "seed", "protocol", "max_episode_steps", "best", "optimism")


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    """What to score, and how."""

    checkpoint_or_run: tyro.conf.Positional[str] = ""
    """A checkpoint file, a run folder, or a sweep's folder of runs. By default, the latest run under runs/."""
    episodes: Annotated[int, Range(1, MOST_GAMES)] = 30
    """Whole games to play, 100,000 at most."""
    seed: Count = 0
    """Seeds the games and the agent's choices."""
    protocol: Literal["training", "sticky", "noop"] = "training"
    """As trained, with sticky actions of 0.25, or with up to 30 no-ops. The last two cap a game at 27,000 steps."""
    max_episode_steps: Count = 0
    """Cut games off here instead. 0 keeps the protocol's cap."""
    best: bool = False
    """Score the run's best checkpoint, not its latest."""
    optimism: Switch = "auto"
    """Whether a DQN agent acts with its optimism. auto: as its run's evaluations did."""
    json: bool = False
    """Print one JSON object for each run, not a table."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    env_processes: Count = 0
    """Processes that step games. 0 means one per core. It never changes results."""
    allow_import: bool = False
    """Import the Python code of the checkpoint's own environment, bonus or network. Only if you trust it."""
    fast_kernels: bool = True
    """Use atarilab's faster ways to compute standard layers. They change results by rounding only."""
    save: bool = False
    """Keep the result in the run's scores.jsonl, for `compare --scores final`. A folder of runs always does."""


def evaluate(options: Options) -> dict[str, Any]:
    """Plays the games, and returns what `--json` prints."""
    checkpoint, path = folder.find_checkpoint(options.checkpoint_or_run, options.best)
    if not options.save:
        return _play(checkpoint, path, options)
    run_dir = path.parent.parent
    if files.expand(options.checkpoint_or_run).is_file() or not folder.holds_run(run_dir):
        raise UsageError(f"--save keeps the result in a run folder. Name one in the place of {path}, or drop --save.")
    chosen = {name: getattr(options, name) for name in _CHANGE_THE_SCORE}
    weights = checkpoint.digest()
    result = final_scores.find(run_dir, weights, chosen) or _play(checkpoint, path, options)
    result |= {
        "weights": weights,
        "checkpoint": str(path),
        "options": chosen,
        "trained_steps": reading.last_step(run_dir),
    }
    final_scores.add(run_dir, result)
    return result


def evaluate_all(options: Options) -> Iterator[tuple[Path, dict[str, Any] | Exception]]:
    """Each run in a folder of runs, with its saved result or with the error that it met. None is played twice."""
    for run_dir in records.find_folders([options.checkpoint_or_run]):
        try:
            yield run_dir, evaluate(dataclasses.replace(options, checkpoint_or_run=str(run_dir), save=True))
        except (UsageError, RunError, OSError) as error:
            yield run_dir, error


def _play(checkpoint: Checkpoint, path: Path, options: Options) -> dict[str, Any]:
    utils.set_up_threads(1)
    device = utils.pick_device(options.device)
    env_id = checkpoint.env_id(options.allow_import)
    if options.protocol != "training" and not games.atari_game(env_id):
        raise UsageError(f"--protocol {options.protocol} is for Atari games, and {env_id} is none. Drop it.")
    if options.optimism != "auto":
        if not optimism.acts(ReplayBonusConfig.subset_of(checkpoint.config)):
            raise UsageError("this agent was not trained to act with optimism. Drop --optimism.")
        checkpoint.config["eval_optimism"] = options.optimism == "on"
    cap = {"max_episode_steps": options.max_episode_steps} if options.max_episode_steps else {}
    protocol = envs.EnvConfig.subset_of(checkpoint.config | PROTOCOLS[options.protocol] | cap)
    player = models.load_player(checkpoint, device, show_bonus=False, allow_import=options.allow_import)
    with switch.fast_kernels(options.fast_kernels), progress.counting("games", options.episodes) as count:
        factory = envs.factory(env_id, protocol)
        played = evaluation.play(player, factory, options.episodes, options.seed, options.env_processes, on_game=count)
    assert played is not None
    scores = [game.score for game in played]
    mean, low, high = map(float, intervals.mean(scores))
    return {
        "checkpoint": str(path),
        "algorithm": checkpoint.algorithm,
        "script": checkpoint.trained_by.label,
        "step": checkpoint.step,
        "env": env_id,
        "protocol": {"name": options.protocol, "summary": envs.describe(env_id, protocol), **protocol.values()},
        "training": privileges(checkpoint.config) or None,
        "seed": options.seed,
        "episodes": len(scores),
        "scores": scores,
        "lengths": [game.length for game in played],
        "timed_out": [game.timed_out for game in played],
        "rooms": [len(game.rooms) for game in played] if played[0].rooms else None,
        "mean": mean,
        "ci95": None if math.isnan(low) else [low, high],
        "median": statistics.median(scores),
        "std": statistics.stdev(scores) if len(scores) > 1 else None,
        "human_normalised": references.human_normalised(env_id, mean),
    }


def _mean(result: dict[str, Any]) -> str:
    interval = " (95% interval {:,.2f} to {:,.2f})".format(*result["ci95"]) if result["ci95"] else ""
    return f"{result['mean']:,.2f}{interval}"


def table(result: dict[str, Any]) -> str:
    """`result`, for people."""
    lines = [f"Agent       {result['checkpoint']} (step {result['step']:,})"]
    if result.get("script", f"train_{result['algorithm']}.py") != f"train_{result['algorithm']}.py":
        lines.append(f"Script      {result['script']}")
    if result["training"]:
        lines.append(f"Training    {result['training']}")
    header = "game       score     steps  rooms" if result["rooms"] else "game       score     steps"
    lines += [f"Protocol    {result['protocol']['summary']}", "", header]
    for index, (score, length) in enumerate(zip(result["scores"], result["lengths"], strict=True)):
        rooms = f"{result['rooms'][index]:>7}" if result["rooms"] else ""
        cut_off = "  (cut off)" if result["timed_out"][index] else ""
        lines.append(f"{index + 1:>4}{score:>12,.10g}{length:>10,}{rooms}{cut_off}")
    lines += ["", f"Mean        {_mean(result)}", f"Median      {result['median']:,.2f}"]
    if result["human_normalised"] is not None:
        lines.append(f"Normalised  {result['human_normalised']:.1%} of human (by DQN Zoo's scores, under no-op starts)")
        if any(result["timed_out"]) and result["protocol"]["max_episode_steps"] < 27_000:
            lines.append(
                "            Those allow 27,000 steps, and games here were cut off sooner: do not compare them."
            )
    return "\n".join(lines)


def _is_folder_of_runs(name: str) -> bool:
    path = files.expand(name)
    return bool(name) and path.is_dir() and not (path / "run.json").exists() and any(path.rglob("run.json"))


def _print_all(options: Options, out: TextIO) -> None:
    """A line for each run as it is scored. A run that fails does not hold up the others."""
    errors = []
    for run_dir, result in evaluate_all(options):
        if isinstance(result, Exception):
            errors.append(result)
            print(f"warning: {run_dir} is not scored: {result}", file=sys.stderr)
        elif options.json:
            print(json.dumps(result), file=out, flush=True)
        else:
            used = f". Training {result['training']}" if result["training"] else ""
            print(f"{run_dir}  step {result['step']:,}  mean {_mean(result)}{used}", file=out, flush=True)
    if errors:
        kind = UsageError if all(isinstance(error, UsageError) for error in errors) else RunError
        raise kind(f"{len(errors)} of the runs could not be scored. Mend that and repeat: the other scores are kept.")
    if not options.json:
        place = shlex.quote(options.checkpoint_or_run)
        print(f"Compare them: atarilab compare {place} --scores final", file=out)


def main(argv: Sequence[str] | None = None) -> None:
    """The command line."""
    with exit_status():
        options = flags.parse(Options(), argv, __doc__)
        out = sys.stdout
        with contextlib.redirect_stdout(sys.stderr):  # an environment's own chatter must not spoil the JSON
            if _is_folder_of_runs(options.checkpoint_or_run):
                _print_all(options, out)
                return
            result = evaluate(options)
        print(json.dumps(result) if options.json else table(result), file=out)


if __name__ == "__main__":
    main()
