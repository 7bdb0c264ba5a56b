"""Check this machine: every trainer's numbers against plain torch on the CPU, stopping and resuming, and speed."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Annotated, Any, TextIO

from atarilab import launcher
from atarilab.checks import part
from atarilab.checks.outcomes import Outcome
from atarilab.config import flags
from atarilab.config.settings import Range, Settings
from atarilab.errors import UsageError, exit_status


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    """What to check."""

    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    json: bool = False
    """Print one JSON object. The lines for people then go to stderr."""
    only: str = ""
    """Run only the parts with this word in their names: agreement, resume, speed, rnd, dqn, a3c or route."""
    seconds: Annotated[float, Range(0, 3600)] = 5.0
    """How long each trainer is timed for."""


def _line(outcome: Outcome) -> str:
    return f"{'ok' if outcome.ok else 'FAILED':<8}{outcome.name:<32}{outcome.detail}"


def check(options: Options, out: TextIO | None = None) -> dict[str, Any]:
    """Prints each outcome to `out` as it is found, and returns what `--json` prints."""
    parts = [name for name in part.PARTS if options.only in name]
    if not parts:
        raise UsageError(f"--only {options.only} matches no part. They are {', '.join(part.PARTS)}.")
    utils = launcher.load("utils")  # before torch
    from atarilab.checks import survey
    from atarilab.learning import devices

    devices.check_name(options.device)
    outcomes = []
    try:
        device = utils.pick_device(options.device)
    except UsageError as error:
        outcomes.append(Outcome("device", False, f"{error} The rest is checked on the CPU."))
        device = utils.pick_device("cpu")
    facts = survey.facts(device)
    print(survey.describe(facts), "", *map(_line, outcomes), sep="\n", file=out, flush=True)
    speeds = {}
    if device.type != "cuda":
        parts = [name for name in parts if "graphs" not in name]
    for name in parts:
        for outcome in part.run(name, str(device), options.seconds):
            print(_line(outcome), file=out, flush=True)
            outcomes.append(outcome)
            if "steps_per_s" in outcome.measured:
                speeds[name.removeprefix("speed-")] = outcome.measured
    advice = survey.advice(facts, outcomes, speeds, device)
    failures = sum(not outcome.ok for outcome in outcomes)
    verdict = f"{failures} of {len(outcomes)} checks failed." if failures else f"All {len(outcomes)} checks passed."
    print("", verdict, *([f"- {line}" for line in advice] or ["There is nothing to change."]), sep="\n", file=out)
    return {
        "ok": not failures,
        "steps_per_s": {name: speeds.get(name, {}).get("steps_per_s") for name in ("rnd", "dqn", "a3c")},
        "machine": facts,
        "checks": [dataclasses.asdict(outcome) for outcome in outcomes],
        "advice": advice,
    }


def main(argv: Sequence[str] | None = None) -> None:
    """The command line. The exit status is 1 if anything failed."""
    with exit_status():
        options = flags.parse(Options(), argv, __doc__)
        result = check(options, sys.stderr if options.json else None)
    if options.json:
        print(json.dumps(result))
    if not result["ok"]:
        raise SystemExit(1)
