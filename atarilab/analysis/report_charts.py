"""The charts of a report, as PNG bytes."""

import io
import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from atarilab.analysis import plots, references
from atarilab.analysis.records import Record
from atarilab.analysis.reference_curves import Reference
from atarilab.logs.route_map import RouteMap
from atarilab.routes.practice import CAUSES

_MOST_DOTS = 5000
_MARKERS = "sD^vP*Xh"
_DIAGNOSTICS = {
    # title: series, and whether the scale is logarithmic
    "Raw bonus": (("bonus/raw", "bonus/raw_max"), True),
    "Bonus as received": (("bonus/normalised", "bonus/normalised_max"), True),
    "Predictor's loss": (("loss/predictor",), True),
    "Share of the advantage": (("advantage/share_ext", "advantage/share_int"), False),
    "Entropy (nats)": (("policy/entropy", "policy/action_entropy"), False),
    "Size of updates": (("policy/kl", "policy/clip_fraction"), False),
    "Values": (("value/mean_ext", "value/mean_int", "q/mean", "q/spread"), False),
    "Explained variance": (("value/explained_variance_ext", "value/explained_variance_int"), False),
    "Dead hidden units": (("q/dead_units",), False),
    "Randomness": (("policy/epsilon", "noise/sigma"), False),
    "Rooms": (("rooms/total", "rooms/mean"), False),
    "Places seen": (("visits/states", "visits/state_actions"), False),
    "Points found, with restores": (("search/points", "route/points"), False),
    "Level found, with restores": (("search/level", "route/level"), False),
    "Scenes and rooms found": (("search/scenes", "search/rooms"), False),
    "Practice of the route": (("practice/reach", "practice/failure_rate", "eval/route_share"), False),
    "Gradient norm": (("optimiser/grad_norm",), True),
    "Steps a second": (("steps_per_s",), False),
}
SERIES = tuple(name for names, _ in _DIAGNOSTICS.values() for name in names)
"""The metrics that are charted."""
_LEFT_TO_TENSORBOARD = {
    *("step", "seconds", "score/mean", "score/max", "score/length", "score/games", "eval/mean", "eval/min", "eval/max"),
    *("loss/total", "loss/policy", "loss/value_ext", "loss/value_int", "loss/imitation", "bonus/game_reward"),
    *("optimiser/lr", "optimiser/updates", "replay/priority", "replay/size", "replay/weight", "ranks/communication"),
    *("practice/hardest", "practice/reward", "route/length", "route/swept", "search/cells"),
    *("loss/pauses", "loss/kickstart", "policy/taught_share"),
}
_LETTERS_IN_A_CHART = 40


def is_other_metric(name: str) -> bool:
    """Whether the report knows nothing of a metric, as with a user's own. Each of those gets a chart."""
    return name not in SERIES and name not in _LEFT_TO_TENSORBOARD and not name.startswith("actions/")


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def _draw_run(axes: Any, run: Record, with_dots: bool) -> None:
    games = run.games
    evaluations = run.evaluations.by_evaluation()
    if with_dots:
        some = slice(None, None, len(games.steps) // _MOST_DOTS + 1)
        axes.plot(games.steps[some], games.scores[some], ".", color="C0", markersize=3, alpha=0.3, label="one game")
    label = f"mean of the last {run.window()} games"
    steps, means = plots.thinned(games.steps, games.running_mean(run.window()))
    axes.plot(steps, means, color="C0", linewidth=2, label=label)
    if len(evaluations.steps):
        axes.plot(evaluations.steps, evaluations.scores, "o-", color="C1", markersize=4, label="evaluation")


def _draw_published(axes: Any, run: Record) -> None:
    _draw_run(axes, run, with_dots=False)
    shown = []
    by_agent = itertools.groupby(sorted(references.published(run.env)), lambda point: point.agent)
    for index, (agent, group) in enumerate(by_agent):
        points = list(group)
        shown += axes.plot(
            [point.steps for point in points],
            [point.score for point in points],
            color=f"C{2 + index}",
            marker=_MARKERS[index % len(_MARKERS)],
            linestyle=":",
            label=f"{agent} ({points[0].protocol.partition(';')[0]})",
        )
    ends = references.random_and_human(run.env)
    for name, score, dashes in zip(("random", "human"), ends or (), (":", "--"), strict=False):
        shown.append(axes.axhline(score, color="0.4", linestyle=dashes, linewidth=1, label=f"{name} (no-op starts)"))
    axes.set_title("Beside published scores")
    axes.legend(handles=shown, loc="upper left", bbox_to_anchor=(1, 1))
    if not np.isfinite(axes.xaxis.get_data_interval()).all():
        axes.set_xlim(0, run.config["total_steps"])
    plots.log_axis(axes, "x")
    plots.count_axis(axes, "steps")


def scores(run: Record, bands: Sequence[Reference] = ()) -> bytes:
    """The run's scores over `bands` and, on a scale that reaches the papers' budgets, beside the published points."""
    has_published = references.published(run.env) or references.random_and_human(run.env)
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    own = figure.add_subplot(1, 2 if has_published else 1, 1)
    _draw_run(own, run, with_dots=True)
    for index, reference in enumerate(bands):
        plots.reference_band(own, reference, until_step=run.step, index=index)
    own.set(title="This run", ylabel="score")
    plots.count_axis(own, "steps")
    own.locator_params(axis="x", nbins=6)
    plots.legend_below(own, own.get_lines(), columns=1 if bands else 2)
    if has_published:
        _draw_published(figure.add_subplot(1, 2, 2), run)
    return _png(figure)


def stages(route_map: RouteMap) -> bytes:
    """How attempts fail in each stage of a route, and the share of whole games that get through it."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    axes = figure.add_subplot()
    numbers = np.arange(len(route_map.stages))
    below = np.zeros(len(numbers))
    shown: list[Any] = []
    for cause, colour in zip(CAUSES, ("C3", "C1", "C4"), strict=True):
        rates = np.array([getattr(stage, cause) for stage in route_map.stages])
        shown.append(axes.bar(numbers, rates, width=1, bottom=below, color=colour, label=f"attempts that {cause}"))
        below = below + rates
    if route_map.games:
        through = np.divide(route_map.games_through(), route_map.games)
        shown += axes.step(numbers, through, where="mid", color="C0", label="whole games that got through")
    twinned = [number for number, stage in enumerate(route_map.stages) if stage.twin is not None]
    if twinned:
        shown += axes.plot(twinned, [1.04] * len(twinned), "v", color="0.4", markersize=4, label="passed twice")
    axes.set(xlabel="stage", ylabel="share", ylim=(0, 1.08))
    plots.legend_below(axes, shown, columns=len(shown))
    return _png(figure)


def _draw_series(axes: Any, run: Record, names: Sequence[str], logarithmic: bool) -> None:
    for name in names:
        steps, values = run.series(name)
        steps, values = plots.thinned(steps, values)
        axes.plot(steps, values, linewidth=1, marker="." if len(steps) < 20 else None, label=name)
    if logarithmic:
        plots.log_axis(axes, "y")
    plots.count_axis(axes, "")
    axes.locator_params(axis="x", nbins=5)


def _small_charts(run: Record, charts: Mapping[str, tuple[Sequence[str], bool]]) -> bytes | None:
    """For each title: the series, and whether the scale is logarithmic. Those that were not logged are left out."""
    logged = {title: [name for name in names if len(run.series(name)[0])] for title, (names, _) in charts.items()}
    logged = {title: names for title, names in logged.items() if names}
    if not logged:
        return None
    rows = math.ceil(len(logged) / 3)
    figure = Figure(figsize=(11, 2.7 * rows), layout="constrained")
    for place, (title, names) in enumerate(logged.items(), 1):
        axes = figure.add_subplot(rows, 3, place)
        _draw_series(axes, run, names, logarithmic=charts[title][1])
        if title == "Explained variance":
            axes.set_ylim(np.clip(axes.dataLim.ymin, -1, 0) - 0.05, 1.05)
        axes.set_title(textwrap.fill(title, _LETTERS_IN_A_CHART))
        if names != [title]:
            plots.legend_below(axes, axes.get_lines(), columns=2 if max(map(len, names)) <= 22 else 1)
    return _png(figure)


def diagnostics(run: Record) -> bytes | None:
    """A small chart for each kind of metric that the run logs."""
    run.load_series(SERIES)
    return _small_charts(run, _DIAGNOSTICS)


def other_metrics(run: Record) -> bytes | None:
    """A small chart for each metric that `diagnostics` does not know, such as those of a user's script or bonus."""
    run.load_series([], also=is_other_metric)
    return _small_charts(run, {name: ([name], True) for name in filter(is_other_metric, run.metric_names)})
