"""Reading checkpoint format 1, which names no classes and has other keys in its networks' state dicts."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from atarilab import launcher
from atarilab.compat import released_methods

_CLASS_WITH_ARGUMENT = {"recurrent": "PpoPolicy", "lstm": "A3cPolicy", "dueling": "QNetwork"}


def classes_of_format_1(init_kwargs: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """It could hold the networks of models.py only, and their arguments tell them apart."""
    return {
        name: {"name": class_name, "module": "models", "source": {"name": "models.py", "stock": True}}
        for name, arguments in init_kwargs.items()
        for argument, class_name in _CLASS_WITH_ARGUMENT.items()
        if argument in arguments
    }


def player_of_released_network(network: Any) -> Callable[..., Any] | None:
    """A network from a copy of the release's models.py has no `player`. It gets that of today's class of its name."""
    known = [base.__name__ for base in type(network).__mro__ if base.__name__ in _CLASS_WITH_ARGUMENT.values()]
    if not known:
        return None
    return functools.partial(getattr(launcher.load("models"), known[0]).player, network)


def _rename_on_loading(cls: Any, renamed: Callable[[Any], Mapping[str, str]]) -> None:
    """`renamed(module)` gives today's name for each old name of a submodule."""
    load = cls._load_from_state_dict

    def renaming(self: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for old, new in renamed(self).items():
            start = f"{prefix}{old}."
            for key in [key for key in state if key.startswith(start)]:
                state[f"{prefix}{new}.{key.removeprefix(start)}"] = state.pop(key)
        load(self, state, prefix, *args, **kwargs)

    cls._load_from_state_dict = renaming


def accept_whitener(cls: Any) -> None:
    """For a network whose `obs_normaliser` was saved as `whitener`."""
    _rename_on_loading(cls, lambda _: {"whitener": "obs_normaliser"})


def adapt_bonus(namespace: dict[str, Any]) -> None:
    accept_whitener(namespace["Bonus"])


def adapt_encoders(namespace: dict[str, Any]) -> None:
    """An encoder saved its convolutions as `convs`, without the activations between them."""

    def renamed(encoder: Any) -> dict[str, str]:
        return {f"convs.{index}": f"layers.{name}" for index, name in enumerate(encoder.convs.names())}

    _rename_on_loading(namespace["ImageEncoder"], renamed)
    released_methods.adapt_image_encoder(namespace["ImageEncoder"])
