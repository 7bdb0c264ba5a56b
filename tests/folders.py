"""Run folders with chosen scores, written without training."""

import json
from pathlib import Path

import tomli_w

import train_dqn
import train_rnd
from atarilab.logs import reading

STICKY = {"sticky_prob": 0.25, "noop_max": 0, "life_loss_terminal": False}


def write_run(path, scores, steps, trainer="rnd", command=(), timed_out=False, metrics=None, **settings):
    """A run of `steps` steps whose games end evenly. By default it is PPO on sticky Pong."""
    if trainer == "rnd":
        config = train_rnd.Config(**{"env": "pong", "bonus": "none", "total_steps": steps} | settings)
    else:
        config = train_dqn.Config(**{"env": "pong", "total_steps": steps} | settings)
    path = Path(path)
    path.mkdir(parents=True)
    description = {
        "format_version": 1,
        "algorithm": trainer,
        "command": [f"/somewhere/train_{trainer}.py", *command],
        "adjustable": config.adjustable(),
        "git_commit": "0123456789" * 4,
    }
    (path / "run.json").write_text(json.dumps(description))
    (path / "config.toml").write_text(tomli_w.dumps(config.values()))
    rows = [
        reading.game_line(steps * number // len(scores), number, score, 9, 0, timed_out)
        for number, score in enumerate(scores, 1)
    ]
    (path / reading.EPISODES).write_bytes(reading.GAMES_HEADER + b"".join(rows))
    (path / reading.METRICS).write_text(json.dumps({"step": steps, "seconds": len(scores), **(metrics or {})}) + "\n")
    return path
