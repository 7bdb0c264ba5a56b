"""The interquartile mean and its interval, beside rliable's on the same scores."""

import numpy as np

from atarilab.analysis import intervals

try:
    from rliable import library, metrics
except ImportError as error:
    raise SystemExit(f"Install the peer: pip install rliable 'arch<8' 'pandas<3' ({error})") from None


def scores(runs: int, games: int) -> np.ndarray:
    """[runs, games] Skewed, and on a scale of each game's own, as human-normalised scores are."""
    random = np.random.default_rng(runs)
    return random.lognormal(0, 0.6, (runs, games)) * random.lognormal(-0.5, 1, games)


def main() -> None:
    for runs, games in ((3, 5), (5, 26), (10, 57)):
        table = scores(runs, games)
        point, bounds = library.get_interval_estimates(
            {"": table}, lambda x: np.array([metrics.aggregate_iqm(x)]), reps=20_000
        )
        for name, figures in (
            ("rliable", [point[""][0], *bounds[""][:, 0]]),
            ("atarilab", intervals.interquartile_mean(list(table.T))),
        ):
            print(f"{runs:>2} runs x {games:>2} games  {name:<9}" + "{:.6f} ({:.4f} to {:.4f})".format(*figures))


if __name__ == "__main__":
    main()
