"""Between a run's stateful parts and its checkpoint files."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from atarilab.errors import RunError, UsageError, note
from atarilab.logs import rewinding
from atarilab.runs import bonus_files, checkpoints, networks, sources
from atarilab.runs.checkpoints import Checkpoint
from atarilab.runs.config import RunConfig
from atarilab.storage import files, store


class Saver:
    """Saves and restores `parts`. One with `use_store` and `stored_names` keeps its bulk in the folder's store."""

    def __init__(
        self,
        algorithm: str,
        config: RunConfig,
        parts: Mapping[str, checkpoints.Stateful],
        init_kwargs: dict[str, dict[str, Any]],
    ) -> None:
        self._algorithm = algorithm
        self._config = config
        self._parts = parts
        self._init_kwargs = init_kwargs
        self._bulky: dict[str, Any] = {name: part for name, part in parts.items() if hasattr(part, "use_store")}
        self._latest_pieces: list[str] = []
        self.script = sources.script_of(type(config), algorithm)
        self._classes = {name: networks.describe(parts[name]) for name in init_kwargs}

    @property
    def has_own_agent(self) -> bool:
        """Whether the agent's class is the user's, so that playing it needs --allow-import."""
        agent_sources = [entry["source"] for entry in self._classes.values()][:1]
        own_encoder = any(entry["own_encoder"] for entry in self._classes.values())
        return own_encoder or any(not (source and source["stock"]) for source in agent_sources)

    def source_files(self) -> list[Path]:
        """The script, the networks' and the bonus's files, the program that was started, and what they import."""
        described = [dataclasses.asdict(self.script), *(entry["source"] for entry in self._classes.values())]
        paths = [Path(source["path"]) for source in described if source and source["path"]]
        roots = dict.fromkeys([*paths, *filter(None, [sources.program()])])
        imported = [file for root in roots for file in sources.with_neighbours(root)]
        return list(dict.fromkeys([*paths, *imported, *bonus_files.of_settings(self._config.values())]))

    def open(self, run_dir: Path) -> Checkpoint | None:
        """Takes `run_dir` as home. If it holds a checkpoint, restores every part from it and returns it."""
        self._folder = run_dir / "checkpoints"
        self._store = store.Store(run_dir)
        for part in self._bulky.values():
            part.use_store(self._store)
        found = checkpoints.read_newest(run_dir, self._store)
        if found is None:
            log = run_dir / "metrics.jsonl"
            if log.exists() and log.stat().st_size:
                best = self._folder / checkpoints.BEST
                other = f"start a new run with --init-from {best}" if best.is_file() else "choose another --run-dir"
                raise UsageError(f"{run_dir} has logs but no checkpoint to go on from. Restore one, or {other}.")
            return None
        checkpoint, path = found
        saved_config = type(self._config).from_saved(checkpoint.config)
        changed = self._config.conflicts(saved_config)
        if changed:
            was = getattr(saved_config, changed[0])
            raise UsageError(f"{path} was trained with {changed[0]} = {was!r}. Put that back in config.toml.")
        missing = self._parts.keys() - checkpoint.parts.keys()
        if missing:
            raise UsageError(f"{path} lacks the state of the {min(missing)}. Start from its weights with --init-from.")
        for name, part in self._parts.items():
            try:
                part.load_state_dict(checkpoint.parts[name])
            except (KeyError, RuntimeError, ValueError):
                raise UsageError(f"the {name} in {path} does not fit this code. Use the code that wrote it.") from None
        self._latest_pieces = checkpoint.pieces
        latest = path.with_name(checkpoints.LATEST)
        if path != latest and latest.exists():  # or the next save would rotate it over the good one
            latest.replace(latest.with_suffix(".damaged"))
        self._keep_later_best(run_dir, checkpoint.step)
        return checkpoint

    def _keep_later_best(self, run_dir: Path, step: int) -> None:
        """The run knows no score from after `step`, and so may replace those weights with worse ones."""
        best = self._folder / checkpoints.BEST
        try:
            best_step = checkpoints.read(best).step
        except UsageError:  # there is none, or nothing in it to keep
            return
        if best_step > step:
            copy = run_dir / rewinding.SET_ASIDE / f"best-step-{best_step}.pt"
            copy.parent.mkdir(exist_ok=True)
            with files.replacing(copy) as file:
                file.write(best.read_bytes())
            note(f"{best} is later than the checkpoint, and may be replaced. A copy is kept as {copy}.")

    def require_finite(self) -> None:
        """Raises FloatingPointError if a network has diverged."""
        for name in self._init_kwargs:
            network = self._parts[name]
            if isinstance(network, nn.Module) and not all(p.isfinite().all() for p in network.parameters()):
                raise FloatingPointError(f"the weights of the {name} are not finite")

    def take(self, step: int, names: Iterable[str]) -> Checkpoint:
        """A checkpoint of the parts `names`. Its tensors are the live ones."""
        self.require_finite()
        try:
            states = {name: self._parts[name].state_dict() for name in names}
        except OSError as error:
            raise RunError(
                f"cannot write to {self._folder}: {error.strerror}. Earlier checkpoints are intact."
            ) from None
        pieces = [piece for name, part in self._bulky.items() if name in states for piece in part.stored_names()]
        return Checkpoint(
            algorithm=self._algorithm,
            config=self._config.values(),
            init_kwargs=self._init_kwargs,
            step=step,
            parts=states,
            pieces=pieces,
            script=dataclasses.asdict(self.script),
            classes=self._classes,
        )

    def write_latest(self, checkpoint: Checkpoint) -> None:
        """Keeps the one before it, and drops the pieces that neither needs."""
        checkpoints.write(checkpoint, self._folder / checkpoints.LATEST, self._folder / checkpoints.PREVIOUS)
        self._store.keep_only({*checkpoint.pieces, *self._latest_pieces})
        self._latest_pieces = checkpoint.pieces

    def write_best(self, step: int) -> None:
        """The networks alone."""
        checkpoints.write(self.take(step, self._init_kwargs), self._folder / checkpoints.BEST)

    def load_weights(self, source: Path) -> None:
        """For `--init-from`. The first network is the agent's, and must match. The others are taken if they do."""
        checkpoint, path = checkpoints.locate(source)
        agent = next(iter(self._init_kwargs))
        if agent not in checkpoint.init_kwargs:
            raise UsageError(f"--init-from: {path} holds a {checkpoint.algorithm} agent, which this script cannot use.")
        for name in self._init_kwargs:
            difference = self._load_network(checkpoint, name) if name in checkpoint.init_kwargs else "it has none"
            if difference and name == agent:
                raise UsageError(f"--init-from: the {name} differs ({difference}). Use the same settings.")
            if difference:
                note(f"--init-from: {path} has no {name} with these settings, so that starts afresh.")

    def _load_network(self, checkpoint: Checkpoint, name: str) -> str:
        """Loads the weights if they suit the network. If not, returns what differs.

        A network may name the `value_kwargs` that only shape its value head. If those or the algorithm differ, the
        saved values are those of other rewards, and its `load_without_values` takes the rest.
        """
        network: Any = self._parts[name]
        loose = getattr(network, "loose_kwargs", ())  # those that its weights need not agree on
        ours = {key: value for key, value in self._init_kwargs[name].items() if key not in loose}
        theirs = checkpoint.init_kwargs[name]
        differing = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]  # an older one lacks some keys
        blocking = [key for key in differing if key not in getattr(network, "value_kwargs", ())]
        if blocking:
            return "; ".join(f"{key} is {theirs[key]} there, {ours[key]} here" for key in blocking)
        other_rewards = bool(differing) or checkpoint.algorithm != self._algorithm
        before = checkpoints.copy_on_host(network.state_dict())
        try:
            if other_rewards and hasattr(network, "load_without_values"):
                network.load_without_values(checkpoint.parts[name])
            else:
                network.load_state_dict(checkpoint.parts[name])
        except RuntimeError:
            network.load_state_dict(before)
            return "its layers have other names or sizes there"
        return ""
