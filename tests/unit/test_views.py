"""The log's window and the thinned curves."""

import math
import random
from itertools import pairwise

import pytest

from jupyter_trainer.jobs.curves import MAX_CHARTS, Charts, Curve
from jupyter_trainer.jobs.log_window import LogWindow


def window(*pieces, **options):
    log = LogWindow(range(2), **options)
    for piece in pieces:
        rank, text = piece if isinstance(piece, tuple) else (0, piece)
        log.add({"kind": "output", "rank": rank, "stream": "stdout", "text": text})
    return log.page()


def texts(*pieces, **options):
    return [text for _, _, text in window(*pieces, **options)["lines"]]


def test_progress_bars_are_redrawn_in_place():
    assert texts("start\n\r1%", (1, "\r5%"), "\r2%") == ["start", "2%", "5%"]
    assert texts("\r1%", "\r100%\r", "\nnext\r\n", "half") == ["100%", "next", "half"]
    assert texts("step 1", "\b2", "\b" * 9 + "x\n\x1b[1A\ry") == ["y"]
    nested = ["\router 0", "\n", "\rinner 0\x1b[A", "\n", "\rinner 1\x1b[A", "\router 1"]
    assert texts(*nested) == ["outer 1", "inner 1"]
    assert texts(*nested, "\n\r   \r\x1b[A\router 2\n", "done\n") == ["outer 2", "done"]


def test_search_ignores_case_and_colours_and_long_lines_are_cut():
    page = window("a\n\x1b[31mLo\x1b[0mss 1\nb\n", "loss 2", search="loss")
    assert ([line[0] for line in page["lines"]], page["matches"], page["total"]) == ([2, 4], 2, 4)
    assert texts("x" * 5000, "y" * 5000 + "\nz") == ["x" * 2000 + "…", "z"]


@pytest.mark.parametrize("seed", range(5))
def test_window_is_the_same_however_the_log_was_cut_up(seed):
    chance = random.Random(seed)
    lines = [f"{chance.choice(['loss', 'step', ''])}{number}" for number in range(1, 3001)]
    text = "".join(f"{chance.choice(['', 'old' + chr(13)]) if seed % 2 else ''}{line}\n" for line in lines)
    cuts = [0, *sorted(chance.sample(range(len(text)), 200)), len(text)]
    pieces = [text[start:end] for start, end in pairwise(cuts)]
    for search, until in (("", math.inf), ("LOSS", math.inf), ("", 777), ("step1", 1500)):
        wanted = [(n, 0, line) for n, line in enumerate(lines, 1) if search.lower() in line and n <= until]
        page = window(*pieces, search=search, until=until)
        later = [n for n, line in enumerate(lines, 1) if search.lower() in line and n > until]
        next_until = later[499] if later[499:] else 3000
        facts = {"total": 3000, "matches": len(wanted), "later": len(later), "next_until": next_until}
        assert page == {"lines": wanted[-500:], **facts}


def test_long_curve_is_thinned_and_keeps_its_spikes_and_its_end():
    curve = Curve()
    for step in range(100_000):
        curve.add(step, {31_337: 99.0, 77_777: -99.0, 5: math.nan}.get(step, step % 7))
    points = curve.points()
    assert len(points) <= 241
    assert points == sorted(points)
    assert {(31_337, 99), (77_777, -99), (99_999, 4)} <= set(points)


def test_charts_pass_over_what_cannot_be_drawn():
    charts = Charts()
    for x, y in ((0, 1), (1, "text"), (2, None), (math.nan, 1), ("3", 1), (4, 10**400)):
        charts.add("a", "", x, y)
    assert charts.facts() == [{"name": "a", "lines": [{"name": "", "points": [(0, 1)], "last": "inf"}]}]
    for name in range(100):
        charts.add(str(name), "", 0, 0)
    assert (len(charts.facts()), len(charts.left_out)) == (MAX_CHARTS, 101 - MAX_CHARTS)
