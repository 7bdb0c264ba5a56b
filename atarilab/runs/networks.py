"""Recording how a network was built, and building it again from a checkpoint."""

import contextlib
import functools
import inspect
import json
import runpy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from atarilab import launcher
from atarilab.errors import UsageError, note
from atarilab.learning.encoders import ImageEncoder
from atarilab.runs import sources
from atarilab.runs.checkpoints import Checkpoint

N = TypeVar("N", bound=type[nn.Module])


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(type(value).__name__)
    return value.tolist()


def _by_name(cls: type, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments. Those in a `*args` are taken to be passed on, and get the base class's names."""
    bound = signature.bind(None, *args, **kwargs)
    bound.apply_defaults()
    arguments: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            arguments |= value
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            inherited = list(inspect.signature(cls.__mro__[1].__init__).parameters)[1:]  # type: ignore[misc]
            arguments |= dict(zip((known for known in inherited if known not in arguments), value, strict=False))
        else:
            arguments[name] = value
    return arguments


def _record_arguments(cls: Any, required: bool) -> None:
    constructor = cls.__init__
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def recording(self: Any, *args: Any, **kwargs: Any) -> None:
        if "init_kwargs" not in vars(self):  # a subclass's arguments stand
            arguments = _by_name(cls, signature, args, kwargs)
            try:
                self.init_kwargs = json.loads(json.dumps(arguments, default=_plain))
            except TypeError as error:
                cause = f"{cls.__name__} was given a {error}, which a checkpoint cannot hold"
                if required:
                    raise UsageError(f"{cause}. Give it numbers, text, and lists or dicts of those.") from None
                note(f"{cause}. So it cannot be rebuilt for enjoy.py and evaluate.py.")
        constructor(self, *args, **kwargs)

    cls.__init__ = recording


def rebuildable(cls: N) -> N:
    """A class decorator: each network keeps its constructor's arguments as `init_kwargs`, which checkpoints store.

    Its subclasses keep theirs too.
    """

    def in_subclasses_too(subclass: Any, **kwargs: Any) -> None:
        super(cls, subclass).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        if "__init__" in vars(subclass):
            _record_arguments(subclass, required=False)

    _record_arguments(cls, required=True)
    cls.__init_subclass__ = classmethod(in_subclasses_too)  # type: ignore[assignment,method-assign]
    return cls


def layer_names(network: object) -> list[str]:
    """The class of each module in `network`. Weights do not show a layer that has none."""
    modules = list(network.modules()) if isinstance(network, nn.Module) else []
    return [type(module).__name__ for module in modules[1:]]


def _has_own_encoder(network: object) -> bool:
    """Whether some encoder in it came from an entry that atarilab's models.py does not define."""
    modules = network.modules() if isinstance(network, nn.Module) else ()
    entries = [module.table_entry for module in modules if isinstance(module, ImageEncoder) and module.table_entry]
    files = (sources.file_of(entry) for entry in entries)
    return any(file and not sources.Source.of(file).stock for file in files)


def describe(network: object) -> dict[str, Any]:
    """An entry of `Checkpoint.classes`."""
    parts = {"layers": layer_names(network), "own_encoder": _has_own_encoder(network)}
    return sources.describe_class(type(network)) | parts


def _require_consent(allow_import: bool, what: str) -> None:
    if not allow_import:
        raise UsageError(f"this checkpoint's {what}, and loading it runs that code. If you trust it: --allow-import.")


def find_class(checkpoint: Checkpoint, name: str, models: ModuleType, allow_import: bool) -> Any:
    """The class of the network `name`. Any that is not in atarilab's `models` is imported only with consent."""
    described = checkpoint.classes.get(name)
    if described is None:
        raise UsageError(
            f"this checkpoint does not name the class of its {name}. Play it from the script that made it."
        )
    source = described["source"] and sources.Source(**described["source"])
    if not (source and source.stock and source.name == "models.py"):
        where = source.label if source else described["module"]
        _require_consent(allow_import, f"{name} is a {described['name']} from {where}")
        return sources.find_class(described, checkpoint.file)
    is_shipped = checkpoint.file and checkpoint.file.resolve().parent == launcher.scripts_folder() / "pretrained"
    if not is_shipped and source.digest and source.digest != sources.Source.of(Path(str(models.__file__))).digest:
        version = checkpoint.file and sources.version_at(checkpoint.file.parent.parent, checkpoint.step)
        is_kept = version and (version / source.name).is_file() and not described.get("own_encoder")
        if is_kept and allow_import:
            return sources.find_class(described, checkpoint.file)
        advice = " With --allow-import, the run's own copy is used." if is_kept else ""
        note(f"models.py has changed since it trained this checkpoint, which may therefore play differently.{advice}")
    found = getattr(models, described["name"], None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UsageError(f"models.py has no network {described['name']}. Use the code that trained this checkpoint.")
    return found


@contextlib.contextmanager
def encoders_of(
    checkpoint: Checkpoint, name: str, table: dict[str, Any], stock: Mapping[str, Any], allow_import: bool
) -> Iterator[None]:
    """Inside this block, `table` has the encoders that the network `name` was trained with.

    Scripts that were loaded before may have replaced those of `stock`, or each other's. So a user's script is run anew.
    """
    before = dict(table)
    is_own = checkpoint.classes.get(name, {}).get("own_encoder")
    try:
        if is_own and not checkpoint.trained_by.stock:
            _require_consent(allow_import, f"encoder comes from {checkpoint.trained_by.label}")
            table.update(stock)
            runpy.run_path(str(sources.locate(checkpoint.trained_by, checkpoint.file)), run_name="atarilab_own")
        elif is_own is False:
            table.update(stock)
        yield
    finally:
        table.clear()
        table.update(before)


def rebuild(checkpoint: Checkpoint, name: str, build: Callable[..., Any]) -> Any:
    """The network `name`, with its weights."""
    try:
        network = build(**checkpoint.init_kwargs[name])
        network.load_state_dict(checkpoint.parts[name])
    except (KeyError, TypeError, RuntimeError):
        raise UsageError(
            f"the checkpoint's {name} does not fit the code that builds it. Use the code that trained it, "
            f"which its run folder keeps in {sources.CODE}/."
        ) from None
    trained = checkpoint.classes.get(name, {}).get("layers")
    if trained is not None and trained != layer_names(network):
        note(f"the {name} was trained with other layers than its class now builds, so it may play differently.")
    return network
