"""The settings of the exploration methods, which become flags of the trainers that use them."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from atarilab.config import extensions, settings
from atarilab.config.settings import ADJUSTABLE, Fraction, NonNegative, Positive, PositiveCount, Range, Settings, Switch
from atarilab.errors import UsageError


def prefix(bonus: str) -> str:
    """What the names of a bonus's own settings start with: e3b_ for e3b or mine.py:E3B, my_bonus_ for MyBonus."""
    class_name = bonus.rpartition(":")[2]
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", class_name).lower().strip("_") + "_"


@dataclasses.dataclass(frozen=True)
class BonusConfig(Settings):
    """Which bonus, and its settings. The fields of a bonus's own `Settings` are added to these when it is chosen."""

    bonus: str = "none"
    """none, rnd, noveld, icm, e3b, simhash, cells, dora, or your own class as my_file.py:MyBonus. Given with --help,
    it adds that bonus's own settings to this list."""
    bonus_per: Literal["auto", "state", "action"] = "auto"
    """Pay for arriving in a state, or for taking an action in one. auto: per state if the bonus allows it, except that
    train_dqn.py takes the first of the bonus's `per`, which for simhash and cells is per action."""
    bonus_encoder: str = "nature"
    """The encoder of the networks of rnd, noveld, icm, e3b and dora: any that --encoder takes."""
    bonus_features: Annotated[int, Range(1, 2**16)] = 512
    """The width of the networks of rnd, noveld and dora, and the outputs of RND's target."""
    whiten_bonus: bool = True
    """Standardise each pixel of the input of rnd, noveld, icm and e3b."""
    whiten_clip: Positive = 5.0
    """Whitened pixels are clipped to plus or minus this."""
    noveld_alpha: NonNegative = 0.5
    """The share of the previous state's novelty that noveld subtracts."""
    hash_bits: Annotated[int, Range(1, 2**16)] = 32
    """Bits in simhash's code. More bits tell more states apart."""
    bloom_size: Annotated[int, Range(20, 2**31)] = 1_000_000
    """The six tables of simhash's Bloom filter are the six primes below this in size. Too small, it overcounts."""
    cell_rows: Annotated[int, Range(1, 4096)] = 8
    """Rows that cells shrinks a frame to."""
    cell_columns: Annotated[int, Range(1, 4096)] = 11
    """Columns that it shrinks a frame to."""
    cell_levels: Annotated[int, Range(2, 256)] = 8
    """Shades that it keeps."""
    dora_gamma: Fraction = 0.99
    """Discount of dora's E-values."""
    dora_n_step: Annotated[int, Range(1, 10_000)] = 3
    """Steps that they look ahead before bootstrapping."""
    dora_lr: Positive = 5e-4
    """Their learning rate, under RMSprop."""
    dora_batch: Annotated[int, Range(1, 2**16)] = 32
    """Steps in an update of the E-values, drawn from the last four batches' worth."""
    dora_steps_per_update: PositiveCount = 4
    """Steps between those updates."""
    dora_target_steps: PositiveCount = 1000
    """Steps between copies into their target network."""

    def __new__(cls, *_: Any, **values: Any) -> Self:
        """So that `Config(bonus="e3b", e3b_ridge=0.5)` works, and `dataclasses.replace` with it."""
        known = settings.kinds(cls).keys()
        extended = cls if values.keys() <= known else cls.extended_for(values)
        if issubclass(extended, cls):
            return super().__new__(extended)
        replaced = known - settings.kinds(extended).keys()
        return extended(**{name: value for name, value in values.items() if name not in replaced})

    @classmethod
    def extended_for(cls, values: Mapping[str, Any]) -> type[Self]:
        from atarilab.exploration import catalogue  # which imports this file

        bonus = values.get("bonus", cls.bonus)
        base = extensions.origin(cls)
        return catalogue.config_class(base, bonus) if isinstance(bonus, str) and bonus != "none" else base

    @classmethod
    def left_behind(cls, values: Mapping[str, Any], chosen: Mapping[str, Any]) -> set[str]:
        bonus = str(values.get("bonus", cls.bonus))
        if bonus == chosen.get("bonus", bonus):
            return set()
        return {name for name in values.keys() - settings.kinds(cls).keys() if name.startswith(prefix(bonus))}

    @classmethod
    def hint(cls, name: str) -> str:
        from atarilab.exploration import catalogue

        for bonus in catalogue.BUILT_IN:
            own = settings.kinds(catalogue.config_class(BonusConfig, bonus)).keys() - settings.kinds(BonusConfig).keys()
            if name in own:
                return f" It needs --bonus {bonus}."
        return ""

    @classmethod
    def from_saved(cls, values: Mapping[str, Any]) -> Self:
        """The own settings of another bonus than this class's are left out: to read them would run its file."""
        foreign = cls.left_behind(values, {"bonus": "none"})
        if foreign and extensions.name_of(cls) == values.get("bonus"):
            name = min(foreign)
            raise UsageError(
                f"this run was trained with {name} = {values[name]!r}, which its bonus no longer has. "
                "Put that setting back, or start a new run."
            )
        return super().from_saved({name: value for name, value in values.items() if name not in foreign})


@dataclasses.dataclass(frozen=True)
class ReplayBonusConfig(BonusConfig):
    """How Q-learning uses a bonus."""

    bonus_scale: NonNegative = 0.1
    """The bonus's weight in the reward (beta). 0 leaves only the optimism."""
    normalise_bonus: Switch = "auto"
    """Divide the bonus by its running root mean square. auto: all but simhash, cells and dora."""
    bonus_batch: PositiveCount = 32
    """New steps between updates of the bonus's predictor, whitening and normaliser."""
    bonus_lr: Positive = 5e-4
    """The predictor's learning rate, under RMSprop."""
    optimism_action: NonNegative = 0.0
    """OPIQ's C_action: act on Q + C_action / (count + 1)^M."""
    optimism_bootstrap: NonNegative = 0.0
    """OPIQ's C_bootstrap: bootstrap from Q + C_bootstrap / (count + 1)^M."""
    optimism_decay: Positive = 2.0
    """OPIQ's M."""
    dora_action: NonNegative = 0.0
    """With --bonus dora, act on Q + this / sqrt(-ln E)."""
    eval_optimism: Annotated[bool, ADJUSTABLE] = False
    """Evaluations and enjoy.py act with the optimism too, not on plain Q."""
