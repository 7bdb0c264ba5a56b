"""From a run's logs to plain findings, each with its evidence and the setting to try."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from atarilab.analysis.records import Record
from atarilab.runs.atlas import Atlas
from atarilab.runs.progress import format_count

_HARD_GAMES = {"montezuma_revenge", "pitfall", "private_eye", "venture", "gravitar", "solaris"}
_HARD_PATIENCE = 25_000_000  # RND averages about 500 on Montezuma's Revenge by then
_PATIENCE = {"rnd": 2_000_000, "dqn": 1_000_000, "a3c": 10_000_000}
_LEAST_GAMES = 10


class Finding(NamedTuple):
    """One thing worth knowing about a run."""

    title: str
    evidence: str
    advice: str
    is_fault: bool = True


class Case(NamedTuple):
    """What the checks look at."""

    run: Record
    atlas: Atlas
    patience: int
    """Steps without progress that are normal."""

    @property
    def improved(self) -> bool:
        """Whether the latest games beat the first by more than three standard errors."""
        scores = self.run.games.scores
        count = min(len(scores) // 4, 100)
        if count < _LEAST_GAMES // 2:
            return False
        first, last = scores[:count], scores[-count:]
        return bool(last.mean() - first.mean() > 3 * np.sqrt((first.var(ddof=1) + last.var(ddof=1)) / count))

    @property
    def rewarded(self) -> bool:
        """Whether the game pays in most recent games."""
        recent = self.run.games.scores[-100:]
        return len(recent) >= _LEAST_GAMES and int(np.count_nonzero(recent)) > len(recent) / 2


def usual_patience(run: Record) -> int:
    """How long a healthy run can show nothing. A shorter budget is judged when it has been spent."""
    budget = int(run.config["total_steps"])
    if not run.is_atari:
        return budget // 4
    return _HARD_PATIENCE if run.env in _HARD_GAMES else min(_PATIENCE.get(run.algorithm, budget), budget)


def _too_early(case: Case) -> Finding | None:
    step, games = case.run.step, len(case.run.games.scores)
    if games >= _LEAST_GAMES and (step >= case.patience or case.improved):
        return None
    return Finding(
        "Too early to judge",
        f"The run has taken {format_count(step)} steps and finished {games:,} games. Here, a healthy one can show no "
        f"gain in score for about {format_count(case.patience)} steps.",
        "Let it run." + " It needs a higher --total-steps." * (case.run.config["total_steps"] < case.patience),
        is_fault=False,
    )


def _entropy_collapsed(case: Case) -> Finding | None:
    name = "policy/action_entropy" if case.run.algorithm == "dqn" else "policy/entropy"
    values, now = case.run.series(name)[1], case.run.recent(name)
    if case.improved or not now < 0.1 or len(values) < 3:
        return None
    advice = "Raise --entropy-weight, or lower --lr."
    if case.run.algorithm == "dqn":
        advice = "Add --epsilon-schedule linear with a higher --epsilon-end, or raise --sigma0."
    evidence = f"{name} is {now:.3f} nats, and the score has not risen. The agent repeats itself, so it finds nothing."
    return Finding("Entropy has collapsed", evidence, advice)


def _bonus_share(run: Record) -> float:
    """PPO logs it. For Q-learning, it is estimated from the bonus and the score of a step."""
    if run.algorithm != "dqn":
        return run.recent("advantage/share_int")
    if not run.config.get("bonus_scale"):
        return np.nan
    bonus = abs(run.recent("bonus/normalised")) * run.recent("score/length")
    return bonus / max(bonus + abs(run.recent("score/mean")), 1e-30)


def _bonus_vanished(case: Case) -> Finding | None:
    share = _bonus_share(case.run)
    if case.improved or not share < 0.02:
        return None
    return Finding(
        "The bonus has vanished",
        f"It makes up {share:.2%} of what the agent learns from, and the score has not risen. Nothing draws it on.",
        "Raise --bonus-scale." if case.run.algorithm == "dqn" else "Raise --int-weight, or lower --predictor-share.",
    )


def _bonus_swamps(case: Case) -> Finding | None:
    share = _bonus_share(case.run)
    if case.improved or not case.rewarded or not share > 0.98:
        return None
    return Finding(
        "The bonus swamps the reward",
        f"Most games earn points, yet the bonus makes up {share:.1%} of what the agent learns from.",
        "Lower --bonus-scale." if case.run.algorithm == "dqn" else "Lower --int-weight, or raise --ext-weight.",
    )


def _no_new_room(case: Case) -> Finding | None:
    if not case.atlas.first_visits or (len(case.atlas.first_visits) >= 24 and case.run.env == "montezuma_revenge"):
        return None
    room, step = max(case.atlas.first_visits.items(), key=lambda pair: pair[1])
    if case.run.step - step < case.patience:
        return None
    advice = {
        "rnd": "Raise --int-weight, or try --policy gru. Seeds differ widely here, so start another too.",
        "dqn": "Try --config opiq-montezuma, or raise --optimism-action.",
    }.get(case.run.algorithm if case.run.config.get("bonus", "none") != "none" else "", "Use train_rnd.py --bonus rnd.")
    evidence = (
        f"The newest of its {len(case.atlas.first_visits)} rooms, room {room}, came at step {format_count(step)}."
    )
    return Finding(f"No new room for {format_count(case.run.step - step)} steps", evidence, advice)


def _updates_too_large(case: Case) -> Finding | None:
    kl = case.run.recent("policy/kl")
    if not kl > 0.04:
        return None
    evidence = f"Each iteration moves the policy by a KL divergence of {kl:.3f}. Up to about 0.02 is usual."
    return Finding("The updates are too large", evidence, "Lower --lr or --epochs.")


def _values_diverge(case: Case) -> Finding | None:
    config, q = case.run.config, case.run.recent("q/mean")
    clipped = config.get("clip_rewards") == "on" or (config.get("clip_rewards") == "auto" and case.run.is_atari)
    added = config.get("optimism_bootstrap", 0) + (config.get("bonus", "none") != "none") + config.get("munchausen", 0)
    bound = (1 + added) / max(1 - config.get("gamma", 1), 1e-9) + abs(config.get("start_bias", 0))
    if not (clipped and q > 1.5 * bound) or config.get("prior_scale"):
        return None
    evidence = f"q/mean is {q:,.0f}, but clipped rewards cannot add up to more than {bound:,.0f}."
    return Finding("The Q-values diverge", evidence, "Lower --lr, raise --target-steps, or use --double.")


_CHECKS: tuple[Callable[[Case], Finding | None], ...] = (
    _values_diverge,
    _entropy_collapsed,
    _updates_too_large,
    _bonus_vanished,
    _bonus_swamps,
    _no_new_room,
    _too_early,
)


def diagnose(run: Record, atlas: Atlas, patience: int = 0) -> tuple[str, list[Finding]]:
    """A verdict in one sentence, and the findings behind it. A `patience` of 0 means the usual one."""
    case = Case(run, atlas, patience or usual_patience(run))
    found = [finding for check in _CHECKS if (finding := check(case))]
    if any(finding.is_fault for finding in found):
        return f"The score has {'risen, but' if case.improved else 'not risen, and'} something needs a look.", found
    if found:
        return "Nothing looks broken. It needs more time.", found
    if case.improved:
        return "The score has risen, and nothing looks broken.", found
    return "The score has not risen, but the logs show no cause. Try another seed, or more exploration.", found
