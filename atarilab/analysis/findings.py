"""From a run's logs to plain findings, each with its evidence and the setting to try."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from atarilab.analysis import curves, matching, references
from atarilab.analysis.records import Record
from atarilab.analysis.reference_curves import Reference
from atarilab.logs.progress import format_count
from atarilab.logs.scoreboard import SCORE_WINDOW
from atarilab.logs.visits import VisitMap

_HARD_GAMES = {"montezuma_revenge", "pitfall", "private_eye", "venture", "gravitar", "solaris"}
_HARD_PATIENCE = 25_000_000  # RND averages about 500 on Montezuma's Revenge by then
_PATIENCE = {"rnd": 2_000_000, "dqn": 1_000_000, "a3c": 10_000_000, "route": 1_000_000}
_LEAST_GAMES = 10
_MONTEZUMA_ROOMS = 24
SERIES = (
    "advantage/share_int",
    "bonus/game_reward",
    "bonus/normalised",
    "policy/action_entropy",
    "policy/entropy",
    "policy/kl",
    "q/dead_units",
    "q/mean",
    "route/level",
    "route/points",
)
"""The metrics that the checks read."""


class Finding(NamedTuple):
    """One thing worth knowing about a run."""

    title: str
    evidence: str
    advice: str
    is_fault: bool = True


def _beats(better: np.ndarray, worse: np.ndarray) -> bool:
    """By more than three standard errors."""
    if min(len(better), len(worse)) < _LEAST_GAMES // 2:
        return False
    error = np.sqrt(better.var(ddof=1) / len(better) + worse.var(ddof=1) / len(worse))
    return bool(better.mean() - worse.mean() > 3 * error)


class Case:
    """What the checks look at. The games are cut into tenths, of which the last two are the recent ones."""

    def __init__(self, run: Record, visit_map: VisitMap, patience: int) -> None:
        self.run = run
        self.visit_map = visit_map
        self.patience = patience
        tenths = np.array_split(run.games.scores, 10)
        self.first = tenths[0]
        middle = np.concatenate(tenths[4:6])
        self.recent = np.concatenate(tenths[8:])
        self.best = max(tenths, key=lambda scores: scores.mean() if len(scores) else -np.inf)
        self.risen = _beats(self.recent, self.first)
        self.rising = _beats(self.recent, middle)
        lost_half = len(self.recent) > 0 and 2 * self.recent.mean() < self.best.mean() + self.first.mean()
        self.fallen = bool(lost_half) and _beats(self.best, self.recent) and self._was_good()
        ends = references.random_and_human(run.env)
        if ends:
            self.good_enough = len(self.recent) > 0 and bool(self.recent.mean() >= ends[1])
        else:  # nothing says how high the score could go
            self.good_enough = self.risen or bool(run.config.get("init_from"))
        self.stalled = self.fallen or not (self.rising or self.good_enough)

    def _was_good(self) -> bool:
        return _beats(self.best, self.first) or bool(self.run.config.get("init_from"))


def usual_patience(run: Record) -> int:
    """How long a healthy run can show nothing."""
    if not run.is_atari:
        return int(run.config["total_steps"]) // 4
    if run.follows_route:
        return int(run.config["search_steps"]) + _PATIENCE["route"]
    return _HARD_PATIENCE if run.env in _HARD_GAMES else _PATIENCE.get(run.algorithm, _HARD_PATIENCE)


def _logs_incomplete(case: Case) -> Finding | None:
    run = case.run
    if run.missing_logs:
        evidence = f"The folder has no {' and no '.join(run.missing_logs)}."
    elif run.missing_games:
        evidence = f"episodes.csv lacks {run.missing_games:,} of the games that the run has finished."
    elif run.surplus_games:
        evidence = f"episodes.csv has {run.surplus_games:,} more games than the run played, so some count twice."
    else:
        return None
    return Finding("The logs are incomplete", evidence, "Restore them from a copy: this page shows only what is left.")


def _too_early(case: Case) -> Finding | None:
    if _logs_incomplete(case):  # the run may be much older than its logs say
        return None
    step = case.run.step
    games = len(case.run.games.scores)
    budget = case.run.config["total_steps"]
    if case.fallen or (games >= _LEAST_GAMES and (step >= case.patience or case.risen or case.good_enough)):
        return None
    return Finding(
        "Too early to judge",
        f"Steps taken: {format_count(step)}. Games finished: {games:,}. Here, a healthy run can show no gain in score "
        f"for about {format_count(case.patience)} steps.",
        "Let it run" + (", with a higher --total-steps." if step >= budget or budget < case.patience else "."),
        is_fault=False,
    )


def _score_fell(case: Case) -> Finding | None:
    if not case.fallen:
        return None
    evidence = (
        f"Its best tenth of games averaged {case.best.mean():,.1f}, and the recent ones {case.recent.mean():,.1f}."
    )
    return Finding(
        "The score has fallen", evidence, "Start from checkpoints/best.pt with --init-from and a lower --lr."
    )


def _entropy_collapsed(case: Case) -> Finding | None:
    name = "policy/action_entropy" if case.run.algorithm == "dqn" else "policy/entropy"
    values = case.run.series(name)[1]
    now = case.run.recent(name)
    if not (case.stalled and now < 0.1 and len(values) >= 3):
        return None
    advice = "Raise --entropy-weight, or lower --lr."
    if case.run.algorithm == "dqn":
        advice = "Add --epsilon-schedule linear with a higher --epsilon-end, or raise --sigma0."
    evidence = f"{name} is {now:.3f} nats, and the score is not rising. The agent repeats itself, so it finds nothing."
    return Finding("Entropy has collapsed", evidence, advice)


def _bonus_share(run: Record) -> float:
    """Of PPO's advantages, or of the rewards that Q-learning is given."""
    if run.algorithm != "dqn":
        return run.recent("advantage/share_int")
    bonus = abs(run.recent("bonus/normalised")) if run.config.get("bonus_scale") else np.nan
    return bonus / max(bonus + run.recent("bonus/game_reward", np.mean), 1e-30)


def _bonus_vanished(case: Case) -> Finding | None:
    run = case.run
    share = _bonus_share(case.run)
    now = abs(run.recent("bonus/normalised"))
    peak = np.abs(run.series("bonus/normalised")[1]).max(initial=0)
    if not (case.stalled and share >= 0 and (share < 0.02 or now < max(peak / 1000, 1e-6))):
        return None
    evidence = f"It makes up {share:.2%} of what the agent learns from"
    if share >= 0.02:
        evidence = f"It is {now:.2g} a step, from a peak of {peak:.2g}"
    advice = "Raise --int-weight, or set --bonus-memory so that its normaliser forgets the start."
    if run.algorithm == "dqn":
        advice = "Raise --bonus-scale."
    return Finding("The bonus has vanished", f"{evidence}, and the score is not rising. Nothing draws it on.", advice)


def _bonus_swamps(case: Case) -> Finding | None:
    share = _bonus_share(case.run)
    rewarded = np.count_nonzero(case.recent) > max(len(case.recent) / 2, 1)
    if not (case.stalled and rewarded and share > 0.98):
        return None
    return Finding(
        "The bonus swamps the reward",
        f"Most games earn points, yet the bonus makes up {share:.1%} of what the agent learns from.",
        "Lower --bonus-scale." if case.run.algorithm == "dqn" else "Lower --int-weight, or raise --ext-weight.",
    )


def _no_new_room(case: Case) -> Finding | None:
    first_visits = case.visit_map.first_visits
    has_seen_all = case.run.env == "montezuma_revenge" and len(first_visits) >= _MONTEZUMA_ROOMS
    if not first_visits or has_seen_all:
        return None
    if case.run.follows_route:  # it is not looking for any
        return None
    room, step = max(first_visits.items(), key=lambda pair: pair[1])
    if case.run.step - step < case.patience:
        return None
    has_bonus = case.run.config.get("bonus", "none") != "none"
    if has_bonus and case.run.algorithm == "rnd":
        advice = "Raise --int-weight, or try --policy gru. Seeds differ widely here, so start another too."
    elif has_bonus and case.run.algorithm == "dqn":
        advice = "Try --config opiq-montezuma, or raise --optimism-action."
    else:
        advice = "Use train_rnd.py --bonus rnd."
    evidence = f"The newest of its {len(first_visits)} rooms, room {room}, came at step {format_count(step)}."
    return Finding(f"No new room for {format_count(case.run.step - step)} steps", evidence, advice)


def _no_route(case: Case) -> Finding | None:
    if case.run.recent("route/points") != 0 or case.run.recent("route/level") > 1:
        return None
    evidence = f"Its route leads to no points, after {format_count(case.run.config['search_steps'])} steps of search."
    return Finding("The search found nothing", evidence, "Start again with more --search-steps, or more --trip-steps.")


def _route_is_blocked(case: Case) -> Finding | None:
    route_map = case.run.route_map
    if route_map is None:
        return None
    number, stage = max(enumerate(route_map.stages), key=lambda pair: pair[1].games_ended)
    if stage.games_ended < max(route_map.games / 4, 2):
        return None
    room = "" if stage.room is None else f"in room {stage.room}, "
    evidence = (
        f"{stage.games_ended} of the last {route_map.games} games got no further. It lies {room}after {stage.standing}"
        f". Of the attempts that enter it, {stage.died:.0%} die, {stage.stalled:.0%} stall and "
        f"{stage.strayed:.0%} stray."
    )
    if stage.twin is not None:
        evidence += f" It looks like stage {stage.twin}, where the route goes another way."
    advice = "Watch it with enjoy.py. Give it more steps: practice gathers here. Another seed gives another route."
    return Finding(f"Games end at stage {number} of {len(route_map.stages)}", evidence, advice, is_fault=False)


def _updates_too_large(case: Case) -> Finding | None:
    kl = case.run.recent("policy/kl")
    if not kl > 0.04:
        return None
    evidence = f"Each iteration moves the policy by a KL divergence of {kl:.3f}. Up to about 0.02 is usual."
    return Finding("The updates are too large", evidence, "Lower --lr or --epochs.")


def _values_diverge(case: Case) -> Finding | None:
    config = case.run.config
    q = case.run.recent("q/mean")
    clipped = config.get("clip_rewards") == "on" or (config.get("clip_rewards") == "auto" and case.run.is_atari)
    added = config.get("optimism_bootstrap", 0)  # the most that a step can pay, beyond its clipped reward
    if config.get("bonus", "none") != "none":
        added += 1
    if config.get("munchausen"):
        added += 1
    bound = (1 + added) / max(1 - config.get("gamma", 1), 1e-9) + abs(config.get("start_bias", 0))
    if not (clipped and q > 1.5 * bound) or config.get("prior_scale"):
        return None
    evidence = f"q/mean is {q:,.0f}, but clipped rewards cannot add up to more than {bound:,.0f}."
    return Finding("The Q-values diverge", evidence, "Lower --lr, raise --target-steps, or use --double.")


def _units_died(case: Case) -> Finding | None:
    share = case.run.recent("q/dead_units")
    if not (case.stalled and share > 0.97):
        return None
    config = case.run.config
    advice = "Lower --sigma0." if config.get("noisy") else "Lower --lr."
    if config.get("dueling") and not config.get("shared_hidden"):
        advice += " Or use --shared-hidden, whose units the value stream keeps alive."
    evidence = (
        f"q/dead_units is {share:.0%}, and the score is not rising. The network ranks the actions alike in every state."
    )
    return Finding("The hidden units have died", evidence, advice)


_CHECKS: tuple[Callable[[Case], Finding | None], ...] = (
    _logs_incomplete,
    _score_fell,
    _no_route,
    _route_is_blocked,
    _values_diverge,
    _units_died,
    _entropy_collapsed,
    _updates_too_large,
    _bonus_vanished,
    _bonus_swamps,
    _no_new_room,
)


def _standings(run: Record, bands: Sequence[Reference]) -> list[matching.Standing]:
    if not bands or len(run.games.scores) < _LEAST_GAMES:
        return []
    curve = curves.curve(run, axis="steps", evaluation=False, window=SCORE_WINDOW)
    assert curve is not None
    standings = [matching.standing(reference, curve.x, curve.y) for reference in bands]
    return [standing for standing in standings if standing]


def _beside_reference(standing: matching.Standing) -> Finding:
    reference = standing.reference
    advice = "It learns as those runs do, so far." if standing.word == "within" else "Confirm it with other seeds."
    if standing.is_far_behind:
        advice = "They had all passed this score in half the steps. Check the settings against theirs"
        advice += f": {reference.details}." if reference.details else "."
    elif standing.word == "behind":
        advice = "One seed can trail them all by chance. Run another before you look for a fault."
    return Finding(f"{standing.word.capitalize()} {reference.name}", str(standing), advice, standing.is_far_behind)


def _verdict(case: Case, has_fault: bool, is_young: bool) -> str:
    if case.fallen:
        trend = "has fallen"
    elif case.rising:
        trend = "is rising"
    elif case.risen:
        trend = "has risen, and then levelled off"
    else:
        trend = "has not risen"
    if has_fault and not len(case.run.games.scores):
        return "There is no score to judge. Something needs a look."
    if has_fault:
        return f"The score {trend}. Something needs a look."
    if is_young:
        return "Nothing looks broken. It needs more time."
    if case.stalled:
        return f"The score {trend}, and the logs show no fault. Try more time, another seed or more exploration."
    return f"The score {trend if case.risen or case.rising else 'is holding'}. Nothing looks broken."


def diagnose(
    run: Record, visit_map: VisitMap, patience: int = 0, bands: Sequence[Reference] | None = None
) -> tuple[str, list[Finding]]:
    """A verdict in one sentence, and the findings behind it.

    A `patience` of 0 means the usual one. The score is held against `bands`: by default, the shipped one that matches.
    """
    run.load_series(SERIES)
    case = Case(run, visit_map, patience or usual_patience(run))
    if bands is None:
        bands = matching.match([run]).references
    beside = [_beside_reference(standing) for standing in _standings(run, bands)]
    outcomes = [check(case) for check in _CHECKS]
    found = [finding for finding in outcomes if finding] + beside
    too_early = None if any(finding.is_fault for finding in beside) else _too_early(case)
    if too_early:
        found.append(too_early)
    has_fault = any(finding.is_fault for finding in found)
    return _verdict(case, has_fault=has_fault, is_young=too_early is not None), found
