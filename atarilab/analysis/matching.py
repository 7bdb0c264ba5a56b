"""Which reference curves a run may fairly be held against, and where it stands beside one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from atarilab.analysis import reference_curves
from atarilab.analysis.records import VARIATION, Record
from atarilab.analysis.reference_curves import Reference, Spread
from atarilab.errors import UsageError
from atarilab.logs.progress import format_count
from atarilab.storage import files

_GAMES_WITHOUT_LIVES = {"boxing", "freeway", "pong"}
_HARMLESS_SHARE_CUT_OFF = 0.05
_TRAINERS = {"rnd": "PPO", "route": "route search"}
_DQN_HEADS = {"q": "DQN", "c51": "C51", "qr": "QR-DQN", "iqn": "IQN"}
_DQN_EXTRAS = ("double", "dueling", "noisy", "prioritised")
_DQN_VARIANTS = ("munchausen", "optimism_action", "optimism_bootstrap", "prior_scale", "start_bias", "subtract_reward")


class Match(NamedTuple):
    """The references to draw behind a run."""

    references: tuple[Reference, ...] = ()
    reason: str = ""
    """Why there are none, where the game has some."""


class Standing(NamedTuple):
    """A score beside a reference's runs."""

    reference: Reference
    step: int
    score: float

    @property
    def word(self) -> str:
        """As `position`."""
        return position(self.score, self.reference.at(self.step))

    @property
    def is_far_behind(self) -> bool:
        """Whether every reference run had gained, and passed this score, in half the steps."""
        half_way = self.reference.at(self.step / 2)
        start = self.reference.at(0)
        return self.word == "behind" and half_way.low > max(self.score, start.high)

    def __str__(self) -> str:
        runs = len(self.reference.scores)
        theirs = f"its {runs} runs have" if runs > 1 else "its one run has"
        spread = self.reference.at(self.step)
        return f"At step {format_count(self.step)} the score is {self.score:,.1f}, and {theirs} {spread}."


def position(score: float, spread: Spread) -> str:
    """A score is "behind" the lowest of the runs, "ahead of" the highest, or else "within" them."""
    if score < spread.low:
        return "behind"
    return "ahead of" if score > spread.high else "within"


def standing(reference: Reference, steps: np.ndarray, scores: np.ndarray) -> Standing | None:
    """At the last step that both the curve (`steps`, `scores`) and the reference reach. None if they share none."""
    step = min(steps[-1], reference.steps[-1])
    if step < max(steps[0], reference.steps[0]):
        return None
    return Standing(reference, step=int(step), score=float(scores[np.searchsorted(steps, step, "right") - 1]))


def _dqn_name(config: Mapping[str, Any]) -> str:
    head = config.get("head")
    name = _DQN_HEADS.get(str(head), "DQN")
    extras = [setting for setting in _DQN_EXTRAS if config.get(setting)]
    is_multi_step = config.get("n_step", 1) > 1
    if any(config.get(setting) for setting in _DQN_VARIANTS) or config.get("bootstrap_heads", 1) > 1:
        return f"a variant of {name}"
    if head == "c51" and is_multi_step and "prioritised" in extras:
        name = "Rainbow"
    elif head in ("q", "c51") and (extras or is_multi_step):
        return f"a variant of {name}"
    elif head == "q" and config.get("optimiser") != "adam":
        name = "DQN with RMSprop"
    steps_per_update = config.get("steps_per_update", 4)
    return name if steps_per_update == 4 else f"{name} at --steps-per-update {steps_per_update:g}"


def algorithm_name(trainer: str, config: Mapping[str, Any]) -> str:
    """The field's name for what a trainer does with these settings, such as PPO or Rainbow."""
    name = _dqn_name(config) if trainer == "dqn" else _TRAINERS.get(trainer, trainer.upper())
    return name if config.get("bonus", "none") == "none" else f"{name} with the {config['bonus']} bonus"


def differences(reference: Reference, config: Mapping[str, Any], share_cut_off: float) -> list[str]:
    """The ways in which a run's protocol differs that move scores. `share_cut_off` of its games met the step cap."""
    theirs = reference.protocol
    found = [f"{name} is {config[name]} here and the default there" for name in VARIATION if config.get(name)]
    for column, setting in (("sticky", "sticky_prob"), ("frame_skip", "frame_skip")):
        if column in theirs and theirs[column] != config[setting]:
            found.append(f"{setting} is {config[setting]:g} here and {theirs[column]:g} there")
    is_terminal = config["life_loss_terminal"]
    if theirs.get("life_loss_terminal", is_terminal) != is_terminal and reference.game not in _GAMES_WITHOUT_LIVES:
        found.append(f"a lost life is terminal only {'here' if is_terminal else 'there'}")
    cap = config["max_episode_steps"]
    if theirs.get("max_episode_steps", cap) != cap and share_cut_off > _HARMLESS_SHARE_CUT_OFF:
        found.append(f"the cap of {cap:,} steps cut off {share_cut_off:.0%} of the games here")
    return found


def candidates(choice: str = "auto") -> Sequence[Reference]:
    """What `--reference` names: auto, none, a shipped source, or a CSV file."""
    if choice == "none":
        return ()
    if choice == "auto":
        return reference_curves.shipped()
    sources = sorted({reference.source for reference in reference_curves.shipped()})
    if choice in sources:
        return [reference for reference in reference_curves.shipped() if reference.source == choice]
    path = files.expand(choice)
    if not path.is_file():
        raise UsageError(f"--reference: there is no file {path}. Name a CSV file, auto, none or {', '.join(sources)}.")
    return reference_curves.read(path)


def match_settings(
    trainer: str, config: Mapping[str, Any], share_cut_off: float, available: Sequence[Reference]
) -> Match:
    """The first shipped reference of this game, algorithm and protocol, or all of a user's that are fair."""
    game = config["env"]
    of_game = [reference for reference in available if reference.game == game]
    if not of_game:
        own = [reference for reference in available if not reference.algorithm]
        return Match(reason=f"{own[0].credit} has no rows for {game}" if own else "")
    algorithm = algorithm_name(trainer, config)
    of_algorithm = [reference for reference in of_game if reference.algorithm in ("", algorithm)]
    if not of_algorithm:
        return Match(reason=f"there is none for {algorithm}")
    if of_algorithm[0].algorithm and config.get("init_from"):
        return Match(reason=f"this run starts from trained weights, and {of_algorithm[0].name} does not")
    fair = [reference for reference in of_algorithm if not differences(reference, config, share_cut_off)]
    if not fair:
        causes = "; ".join(differences(of_algorithm[0], config, share_cut_off))
        return Match(reason=f"{of_algorithm[0].name} has another protocol ({causes})")
    return Match(tuple(fair[:1] if fair[0].algorithm else fair))


def match(runs: Sequence[Record], available: Sequence[Reference] | None = None) -> Match:
    """For the seeds of one experiment on one game. By default, from the shipped references."""
    games = sum(len(run.games.scores) for run in runs)
    share_cut_off = sum(run.games.timed_out for run in runs) / max(games, 1)
    available = reference_curves.shipped() if available is None else available
    return match_settings(runs[0].algorithm, runs[0].config, share_cut_off, available)
