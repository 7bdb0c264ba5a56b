"""Logs that were cut, re-saved or re-sorted: no reader shows a wrong score, and a resume loses nothing."""

import csv
import io
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import train_rnd
from atarilab.analysis import compare, records, report
from atarilab.environments.games import Game
from atarilab.errors import UsageError
from atarilab.logs import reading, writer
from atarilab.runs.run import Run
from support import episodes, points, refusal

NAMES = (reading.METRICS, reading.EPISODES, reading.EVALUATIONS)
CLEAN = reading.GAMES_HEADER.decode() + "100,0.5,55,100,,0\n2000,13.8,-1.25,90,2,1\n3000,20.0,1435,7,,0\n"


def cells(text, change, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(map(change, csv.reader(text.splitlines())))
    return out.getvalue()


def latest_first(text):
    header, *rows = text.splitlines(keepends=True)
    return "".join([header, *sorted(rows, key=lambda row: -int(row.partition(",")[0]))])


SPELLINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "unicode text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "quoted decimal commas": lambda text: cells(text, lambda row: [c.replace(".", ",") for c in row]).encode(),
    "title": lambda text: ("Résultats,,,,,\n\n" + text).encode("cp1252"),
    "empty rows": lambda text: (text + ",,,,,\n\n").encode(),
    "capitals": lambda text: text.title().replace("_", " ").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "quoted": lambda text: cells(text, list, quoting=csv.QUOTE_ALL).encode(),
    "columns reversed": lambda text: cells(text, reversed).encode(),
    "a column of notes": lambda text: cells(text, lambda row: [*row, "a, b"]).encode(),
    "a column cleared": lambda text: text.replace(",0\n", ",\n").replace(",1\n", ",\n").encode(),
    "whole seconds": lambda text: text.replace(".0,", ",").encode(),
    "sorted": lambda text: latest_first(text).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_resaved_log_reads_as_the_clean_one(spelling, capsys):
    Path("games.csv").write_bytes(SPELLINGS[spelling](CLEAN))
    games = records.Games.read(Path("games.csv"))
    assert games.steps.tolist() == [100, 2000, 3000]
    assert games.seconds.tolist() == [0.5, 13.8, 20]
    assert games.scores.tolist() == [55, -1.25, 1435]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "row", ["480,1.5,1040,3.2,0,20,1,1", "480,1.5,10", "480,1.5,10,,,", "480,1.5,nan,3,,0", "Mean,,12,,,", "48\0\0\0"]
)
def test_a_row_that_is_not_whole_is_left_out_with_a_warning(row, capsys):
    Path("games.csv").write_text(CLEAN.replace("2000,", f"{row}\n2000,"))
    assert records.Games.read(Path("games.csv")).scores.tolist() == [55, -1.25, 1435]
    assert "line 3 is torn" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("1435", '"1,435"'), "line 4: score is '1,435'"),
        (CLEAN.replace(",", ";").replace(".", ",").replace("1435", "1.435"), "line 4: score is '1.435'"),
        (CLEAN.replace("2000", "2.001"), "line 3: step is '2.001'"),
        (CLEAN.replace("55", "#VALUE!"), "line 2: score is '#VALUE!'"),
        (CLEAN.replace("score", "points"), "no header line that names step, seconds, score"),
        (CLEAN.replace("length", "Score"), "two columns are named score"),
    ],
)
def test_a_cell_with_no_sure_reading_is_refused_by_line(text, cause):
    Path("games.csv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        records.Games.read(Path("games.csv"))


def test_a_log_cut_at_any_byte_gives_its_whole_rows_and_no_others():
    for size in range(len(CLEAN) + 1):
        Path("games.csv").write_text(CLEAN[:size])
        whole = sum(row.count(",") == 5 for row in CLEAN[:size].splitlines()[1:])
        assert records.Games.read(Path("games.csv")).scores.tolist() == [55, -1.25, 1435][:whole]


def test_metrics_are_read_in_the_order_of_their_steps_and_without_torn_lines(capsys):
    lines = [
        '\ufeff{"step": 20, "seconds": 2, "a": 2, "b": 7}',
        '{"step": 90, "seconds": 9, "a": {"step": 30, "seconds": 3, "a": 3}',
        '{"step": 10, "seconds": 1, "a": 1}',
        "40",
        '{"step": 50, "seconds": 5, "a": 5',
    ]
    path = Path(reading.METRICS)
    path.write_bytes("\r\n".join(lines).encode())
    assert reading.last_step(Path()) == 20
    assert reading.last_step(Path("nowhere")) == 0
    steps, series = reading.read_series(path, ["a", "b", "c"])
    assert steps.tolist() == [10, 20]
    assert {name: str(values.tolist()) for name, values in series.items()} == {"a": "[1.0, 2.0]", "b": "[nan, 7.0]"}
    assert "3 lines (2, 4, 5) are torn" in capsys.readouterr().err
    assert [point["a"] for point in reading.read_points(path)] == [1, 2]


EVENTS = st.lists(
    st.tuples(st.sampled_from(NAMES), st.sampled_from([0, 0, 1, 500]), st.integers(-2100, 2100)), max_size=14
)
"""Each is a row of one log: the log, the steps since the row before, and a score in hundredths."""


def open_logs(folder, **arguments):
    with mock.patch.object(writer, "SummaryWriter"):
        logs = writer.Logs(folder, **arguments)
    logs.write_games([], 0, reading.EVALUATIONS)
    return logs


def play(logs, events, start, stop):
    """Writes `events[start:stop]`, and returns the step reached."""
    step = 1 + sum(steps for _, steps, _ in events[:start])
    for index, (name, steps, score) in enumerate(events[start:stop], start):
        step += steps
        if name == reading.METRICS:
            logs.write_point(step, index, {"loss": score})
        else:
            logs.write_games([(step, Game(score / 100, 9, False))], index, name)
    return step


@pytest.mark.slow
@pytest.mark.parametrize("sizes_only", [False, True], ids=["today", "first release"])
@given(events=EVENTS, data=st.data())
def test_a_resumed_runs_logs_equal_an_unbroken_runs(sizes_only, events, data):
    saved = data.draw(st.integers(0, len(events)))
    respell = data.draw(st.sampled_from([str.encode, *(s for name, s in SPELLINGS.items() if "cleared" not in name)]))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        logs = open_logs(folder)
        step = play(logs, events, 0, saved)
        sizes = {key: value for key, value in logs.sync().items() if key in NAMES or not sizes_only}
        play(logs, events, saved, len(events))
        logs.close()
        unbroken = {name: (folder / name).read_text() for name in NAMES}
        for name in (reading.EPISODES, reading.EVALUATIONS):
            header, *rows = unbroken[name].splitlines(keepends=True)
            (folder / name).write_bytes(respell("".join([header, *data.draw(st.permutations(rows))])))
        torn_at = data.draw(st.integers(sizes[reading.METRICS], len(unbroken[reading.METRICS])))
        (folder / reading.METRICS).write_bytes(SPELLINGS["crlf"](unbroken[reading.METRICS][:torn_at]))
        logs = open_logs(folder, sizes=sizes, checkpoint_step=step)
        assert {name: logs.sync()[name] for name in sizes} == sizes
        play(logs, events, saved, len(events))
        logs.close()
        assert {name: (folder / name).read_text() for name in NAMES} == unbroken


def test_what_a_resume_cuts_is_set_aside_and_an_untouched_log_is_left_alone(capsys):
    events = [(name, 10, 100 * index) for index, name in enumerate(NAMES * 2)]
    logs = open_logs(Path())
    step = play(logs, events, 0, 3)
    sizes = logs.sync()
    logs.close()
    for number in (1, 2):
        logs = open_logs(Path(), sizes=sizes, checkpoint_step=step)
        play(logs, events, 3, 6)
        logs.close()
        assert Path("set-aside").exists() == (number == 2)
    assert "kept in set-aside/1" in capsys.readouterr().err
    assert Path("set-aside/1/episodes.csv").read_bytes() == reading.GAMES_HEADER + b"51,4.0,4,9,,0\n"
    assert points("set-aside/1") == [{"step": 41, "loss": 300}]
    with_notes = SPELLINGS["a column of notes"](Path("episodes.csv").read_text())
    Path("episodes.csv").write_bytes(with_notes)
    open_logs(Path(), sizes=sizes, checkpoint_step=step).close()
    assert Path("set-aside/2/episodes.csv").read_bytes() == with_notes


def test_a_resume_that_cannot_read_one_log_changes_none():
    Path("episodes.csv").write_text(CLEAN)
    Path("evaluations.csv").write_text(CLEAN.replace("55", "many"))
    with pytest.raises(UsageError, match=r"evaluations\.csv, line 2"):
        open_logs(Path(), checkpoint_step=100)
    assert Path("episodes.csv").read_text() == CLEAN


def train(folder, scores):
    """Starts or continues a run in which two games end every 100 steps."""
    with Run("rnd", train_rnd.Config(env="pong"), Path(folder), {}, {}, "cpu") as run:
        for score in scores:
            run.advance(100, [Game(score, 100, False), Game(-score, 100, False)])
            run.log({})


@pytest.mark.slow
def test_a_partial_copy_resumes_with_a_gap_and_no_spliced_line(capsys):
    train("run", [1, 2, 1040])
    for name in ("episodes.csv", "metrics.jsonl"):
        Path("run", name).write_bytes(Path("run", name).read_bytes()[:-9])
    train("run", [4])
    warnings = capsys.readouterr().err
    assert all(words in warnings for words in ("episodes.csv: line 7 is torn", "metrics.jsonl: line 3", "has a gap"))
    assert [row["score"] for row in episodes("run")] == ["1", "-1", "2", "-2", "1040", "4", "-4"]
    assert [point["step"] for point in points("run")] == [100, 200, 400]
    assert records.Record(Path("run")).missing_games == 1


@pytest.mark.slow
def test_missing_logs_are_named_and_one_bad_run_does_not_end_a_comparison(capsys):
    train("runs/good", [1, 2])
    for name in ("bad", "bare", "edited"):
        shutil.copytree("runs/good", f"runs/{name}")
    Path("runs/bad/episodes.csv").write_text(CLEAN.replace("55", "many"))
    config = Path("runs/edited/config.toml")
    config.write_text(config.read_text().replace("sticky_prob = 0.25", 'sticky_prob = "yes"'))
    Path("runs/bare/episodes.csv").unlink()
    found = compare.compare(compare.Options())
    assert [seed.run.path.name for line in found for seed in line.seeds] == ["good"]
    warnings = capsys.readouterr().err
    assert all(words in warnings for words in ("bad/episodes.csv, line 2", "bare has no episodes", "edited/config"))
    assert "line 2" in refusal(compare.main, ["runs/bad"], capsys)
    report.main(["runs/bare"])
    said = capsys.readouterr().out
    assert "has no episodes.csv" in said
    assert "Let it run" not in said
    Path("runs/bare/metrics.jsonl").unlink()
    assert "no metrics.jsonl and no episodes.csv" in refusal(report.main, ["runs/bare"], capsys)
