"""Heat maps of the maze: true visits, estimated counts and Q-values, for each cell and action."""

import contextlib
from typing import Any

import numpy as np
import torch

from atarilab.environments import maze, shard
from atarilab.exploration import optimism
from atarilab.exploration.bonus import Bonus
from atarilab.exploration.settings import ReplayBonusConfig
from atarilab.learning import transfer
from atarilab.logs.visits import VisitMap
from atarilab.runs.run import Run

_CELLS = [(int(row), int(column)) for row, column in np.argwhere(~maze.WALLS)]


def is_maze(env_id: str) -> bool:
    """Whether there are maps to draw."""
    return env_id.rpartition(":")[2] == "atarilab/Maze-v0"


@torch.no_grad()
def survey(
    factory: shard.EnvFactory, network: Any, bonus: Bonus | None, config: ReplayBonusConfig, visit_map: VisitMap
) -> dict[str, np.ndarray]:
    """Puts the player on every open cell. Each array is [24, 24, A], with NaN in the walls."""
    with contextlib.closing(factory()) as env:
        obs = np.stack([env.observe_as_first(maze.observation(cell)) for cell in _CELLS])
    seen = transfer.upload(obs, next(network.parameters()).device)
    visits = [[visit_map.actions[row * maze.SIDE + column, action] for action in range(4)] for row, column in _CELLS]
    by_cell = {"visits": torch.tensor(visits)}
    if bonus is not None and bonus.defines("counts") and bonus.setup.per_action:
        by_cell["counts"] = bonus.counts(optimism.unstored(bonus, seen))
    by_cell["q"] = network.by_member(network(seen).q).mean(0).cpu()
    if bonus is not None and optimism.acts(config):
        by_cell["acting_q"] = by_cell["q"] + optimism.for_acting(config, bonus, optimism.unstored(bonus, seen)).cpu()
    arrays = {name: np.full((maze.SIDE, maze.SIDE, 4), np.nan, np.float32) for name in by_cell}
    for name, values in by_cell.items():
        arrays[name][~maze.WALLS] = values.cpu().numpy()
    return arrays


def draw(arrays: dict[str, np.ndarray]) -> Any:
    """A row for each array, and a column for each action. Counts share one logarithmic scale."""
    from matplotlib import colors  # here, so that the other environments' runs do not load it
    from matplotlib.figure import Figure

    titles = {"visits": "true visits", "counts": "estimated counts", "q": "Q", "acting_q": "Q with optimism"}
    figure = Figure(figsize=(9, 2.1 * len(arrays)), layout="constrained")
    most = max(10, *(np.nanmax(arrays[name]) for name in ("visits", "counts") if name in arrays))
    for row, (name, values) in zip(figure.subplots(len(arrays), 4, squeeze=False), arrays.items(), strict=True):
        counted = name in ("visits", "counts")
        scale = (
            colors.SymLogNorm(1, vmin=0, vmax=most) if counted else colors.Normalize(*np.nanpercentile(values, [0, 99]))
        )
        for action, axes in enumerate(row):
            image = axes.imshow(values[..., action], "viridis" if counted else "magma", scale)
            axes.plot(*maze.GOAL[::-1], "w*", markersize=6)
            axes.set(xticks=[], yticks=[], facecolor="0.6")
            axes.set_title(f"{titles[name]}, action {action}", fontsize=9)
        figure.colorbar(image, ax=row)
    return figure


def write(run: Run, factory: shard.EnvFactory, network: Any, bonus: Bonus | None, config: ReplayBonusConfig) -> None:
    """Puts this step's maps in TensorBoard, and in the run's maps/ as a picture and as arrays."""
    with run.paused("drawing maps"):
        arrays: dict[str, Any] = survey(factory, network, bonus, config, run.visit_map)
        stem = run.dir / "maps" / f"step{run.step}"
        stem.parent.mkdir(exist_ok=True)
        np.savez_compressed(stem.with_suffix(".npz"), **arrays)
        picture = stem.with_suffix(".png")
        draw(arrays).savefig(picture, dpi=90)
        run.logs.write_image("maps/maze", picture.read_bytes(), run.step)
