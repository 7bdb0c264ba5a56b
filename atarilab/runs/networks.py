"""Recording how a network was built, and building it again from a checkpoint."""

import functools
import inspect
import json
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from atarilab.errors import UsageError, note
from atarilab.runs import sources
from atarilab.runs.checkpoints import Checkpoint

N = TypeVar("N", bound=type[nn.Module])


def rebuildable(cls: N) -> N:
    """A class decorator: each network keeps its constructor's arguments as `init_kwargs`, which checkpoints store."""
    constructor = cls.__init__
    signature = inspect.signature(constructor)

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise UsageError(
                f"{cls.__name__} was given a {type(value).__name__}, which a checkpoint cannot hold. "
                "Give it numbers, text, and lists or dicts of those."
            )
        return value.tolist()

    @functools.wraps(constructor)
    def recording(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            arguments |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        if "init_kwargs" not in vars(self):  # a subclass's arguments stand
            self.init_kwargs = json.loads(json.dumps(arguments, default=plain))
        constructor(self, *args, **kwargs)

    cls.__init__ = recording  # type: ignore[method-assign]
    return cls


def layer_names(network: object) -> list[str]:
    """The class of each module in `network`. Weights do not show a layer that has none."""
    modules = list(network.modules()) if isinstance(network, nn.Module) else []
    return [type(module).__name__ for module in modules[1:]]


def describe(network: object) -> dict[str, Any]:
    """An entry of `Checkpoint.classes`."""
    return sources.describe_class(type(network)) | {"layers": layer_names(network)}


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
    found = getattr(models, described["name"], None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UsageError(f"models.py has no network {described['name']}. Use the code that trained this checkpoint.")
    return found


def import_script(checkpoint: Checkpoint, allow_import: bool, what: str) -> None:
    """Runs the user's script that trained `checkpoint`, for `what` it adds to atarilab. A stock script adds nothing."""
    script = checkpoint.trained_by
    if not script.stock:
        _require_consent(allow_import, f"{what} comes from {script.label}")
        sources.load(script, checkpoint.file)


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
