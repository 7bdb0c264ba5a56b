"""scores.jsonl in a run folder: what evaluate.py has found, one result a line, the newest last."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from atarilab.errors import note

FILE = "scores.jsonl"


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        result = json.loads(line)
        is_whole = math.isfinite(result["mean"]) and result["step"] >= 0 and result["protocol"]["summary"]
        is_whole = is_whole and isinstance(result["options"], dict)
    except (ValueError, KeyError, TypeError):
        return None
    return result if is_whole else None


def read(run_dir: Path) -> list[dict[str, Any]]:
    """Every whole result, oldest first."""
    path = run_dir / FILE
    if not path.is_file():
        return []
    results = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        result = _parse(line)
        if result is not None:
            results.append(result)
        elif line.strip():
            note(f"{path}: line {number} is torn or incomplete, and is left out.")
    return results


def find(run_dir: Path, weights: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """An earlier result for the weights with this digest, under these `options` of evaluate.py."""
    same = [result for result in read(run_dir) if result.get("weights") == weights and result["options"] == options]
    return same[-1] if same else None


def add(run_dir: Path, result: Mapping[str, Any]) -> None:
    """Makes `result` the newest. Earlier ones stay."""
    path = run_dir / FILE
    before = path.read_bytes() if path.is_file() else b""
    line = json.dumps(result).encode() + b"\n"
    if before.splitlines(keepends=True)[-1:] == [line]:
        return
    with path.open("ab") as file:
        if before and not before.endswith(b"\n"):
            file.write(b"\n")
        file.write(line)
