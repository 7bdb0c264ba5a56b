"""The settings of the exploration methods, which become flags of the trainers that use them."""

import dataclasses
from typing import Annotated, Literal

from atarilab.config.settings import ADJUSTABLE, Fraction, NonNegative, Positive, PositiveCount, Range, Settings, Switch


@dataclasses.dataclass(frozen=True)
class BonusConfig(Settings):
    """Which bonus, and each one's own settings."""

    bonus: str = "none"
    """none, rnd, noveld, simhash, cells, dora, or your own class as my_file.py:MyBonus."""
    bonus_per: Literal["auto", "state", "action"] = "auto"
    """Pay for arriving in a state, or for taking an action in one. auto: per state if the bonus allows it, except that
    train_dqn.py takes the first of the bonus's `per`, which for simhash and cells is per action."""
    bonus_encoder: str = "nature"
    """The encoder of the networks of rnd, noveld and dora: any that --encoder takes."""
    bonus_features: Annotated[int, Range(1, 2**16)] = 512
    """The width of those networks, and the outputs of RND's target."""
    whiten_bonus: bool = True
    """Standardise each pixel of the input of rnd and noveld."""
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
