"""The user's own names and order for groups of runs."""

from collections.abc import Mapping, Sequence

from atarilab.analysis.records import Record
from atarilab.errors import UsageError
from atarilab.storage import files

Groups = Mapping[str, list[Record]]


def _has_setting(run: Record, word: str) -> bool:
    """Whether `word` is such as lr=1e-4, and true of `run`."""
    name, _, wanted = word.partition("=")
    value = run.config.get(name.replace("-", "_"))
    if value is None:
        return False
    try:
        return float(wanted) == value
    except ValueError:
        return wanted.lower() == str(value).lower()


def _fits(selector: str, label: str, runs: Sequence[Record]) -> bool:
    return all(word in label.split() or _has_setting(runs[0], word) for word in selector.split())


def _lies_in(selector: str, runs: Sequence[Record]) -> bool:
    place = files.expand(selector).resolve()
    return any(run.path.resolve().is_relative_to(place) for run in runs)


def select(groups: Groups, selector: str, flag: str) -> str:
    """The label of the one group that `selector` means: its label, words of it, its settings, or a run's folder."""
    if selector in groups:
        return selector
    found = [label for label, runs in groups.items() if _fits(selector, label, runs)]
    if not found:
        found = [label for label, runs in groups.items() if _lies_in(selector, runs)]
    if len(found) == 1:
        return found[0]
    choices = ", ".join(f'"{label}"' for label in found or groups)
    raise UsageError(f'{flag}: "{selector}" fits {"several groups" if found else "no group"}. Name one of {choices}.')


def arrange(groups: Groups, renames: Sequence[tuple[str, str]], order: Sequence[str]) -> dict[str, list[Record]]:
    """`groups` under their new names: first those in `order`, then the renamed ones, then the rest."""
    names: dict[str, str] = {}
    for selector, name in renames:
        label = select(groups, selector, "--label")
        if label in names:
            raise UsageError(f'--label names the group "{label}" twice. Keep one.')
        names[label] = " ".join(name.split()) or label
    names |= {label: label for label in groups if label not in names}
    labels = {name: label for label, name in names.items()}
    for label, name in names.items():
        if labels[name] != label:
            raise UsageError(f'--label: "{label}" and "{labels[name]}" would both be "{name}". Give each its own name.')
    first = [labels[word] if word in labels else select(groups, word, "--order") for word in order]
    return {names[label]: groups[label] for label in [*first, *names]}
