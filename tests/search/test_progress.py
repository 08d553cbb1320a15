"""What a long compilation shows, on a terminal and elsewhere."""

import io
import logging
import re
import sys

import numpy as np
import pytest

import satura
from satura.search import progress

X = np.ones((200, 200), np.float32)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def long(monkeypatch):
    """Every compilation counts as a long one."""
    monkeypatch.setattr(progress, "_BAR_DELAY", 0)
    monkeypatch.setattr(progress, "_LINE_DELAY", 0)
    monkeypatch.setattr(progress, "_LINE_SPACING", 1e9)


def compile_two_regions(budget=0):
    satura.compile(lambda x: (x @ x).cumsum(0)[::2], X, budget=budget)


def test_each_phase_gets_a_line_where_there_is_no_terminal(long, capsys):
    compile_two_regions(budget=6)
    printed = capsys.readouterr()
    lines = [re.sub(r"[\d.]+ s\b", "N s", line) for line in printed.err.splitlines()]
    assert lines[:2] == [
        f"satura: {phase}, 1 of 2 regions (N s so far)" for phase in ("making first plans", "searching")
    ]
    assert re.fullmatch(r"satura: timing candidates, \d of N s \(N s so far\)", lines[2])
    assert (lines[3:], printed.out) == (["satura: ended after N s"], "")


def test_a_terminal_gets_a_bar_that_is_wiped_at_the_end(long, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    compile_two_regions()
    *frames, blank, rest = terminal.getvalue().split("\r")
    assert any(re.fullmatch(r"satura: searching \|.+\| \d of 2 regions *", frame) for frame in frames)
    assert (blank.strip(), rest, "\n" in terminal.getvalue()) == ("", "", False)


def test_a_short_compilation_shows_nothing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_DELAY", 1e9)
    satura.compile(lambda x: x + 1, X, budget=0)
    assert capsys.readouterr().err == ""


def test_the_logger_silences_both(long, monkeypatch, caplog):
    caplog.set_level(logging.WARNING, "satura.progress")
    for stream in (Terminal(), io.StringIO()):
        monkeypatch.setattr(sys, "stderr", stream)
        satura.compile(lambda x: x + 1, X, budget=0)
        assert stream.getvalue() == ""


class Tee:
    def write(self, text):
        raise BrokenPipeError

    def flush(self):
        pass


def test_a_stream_that_is_closed_or_no_file_stops_no_compilation(long, monkeypatch):
    closed = io.StringIO()
    closed.close()
    for stream in (Tee(), closed, None):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            y = satura.compile(lambda x: x + 1, X, budget=0)(X)
        assert (y == 2).all()
