"""A trainer for tests of sweeps, which starts at once: it counts steps, and logs a score that peaks at x = 0.3.

A run waits halfway for as long as the file `hold-NAME` exists, where NAME is its folder's or `all`.
"""

import json
import sys
import time
import tomllib
from pathlib import Path

from atarilab.system import signals

if __name__ != "__main__":  # only a sweep's plan needs these, and they load slowly
    import dataclasses

    from atarilab.runs.config import RunConfig

    @dataclasses.dataclass(frozen=True)
    class Config(RunConfig):
        env: str = "CartPole-v1"
        total_steps: int = 4
        x: float = 0.3
        depth: int = 1
        flavour: str = "plain"


def main(argv):
    config = {"total_steps": 4, "x": 0.3, "seed": 1} | tomllib.loads(Path(argv[1]).read_text())
    if config.get("flavour") == "broken":
        sys.exit("error: this flavour is broken")
    run_dir = Path(argv[3])
    checkpoint = run_dir / "checkpoints" / "latest.pt"
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    (run_dir / "config.toml").write_text(f"total_steps = {config['total_steps']}")
    step = int(checkpoint.read_text()) if checkpoint.exists() else 0
    with signals.StopRequest() as stop:
        print(f"from step {step}", flush=True)
        while step < config["total_steps"] and not stop.received:
            if step == config["total_steps"] // 2 and any(Path(f"hold-{n}").exists() for n in ("all", run_dir.name)):
                time.sleep(0.02)
                continue
            step += 1
            score = config["seed"] - abs(config["x"] - 0.3)
            with (run_dir / "metrics.jsonl").open("a") as log:
                print(json.dumps({"step": step, "seconds": step, "score/mean": score}), file=log)
        if config.get("flavour") != "forgetful":
            checkpoint.write_text(str(step))


if __name__ == "__main__":
    main(sys.argv[1:])
