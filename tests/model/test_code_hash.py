"""A plug-in's hash changes with what it computes, and with nothing else."""

import itertools
import linecache
import runpy
import sys

import pytest

from hchunk.model.plugins.code_hash import code_hash

HELPERS = "def squash(x):\n    return x.sigmoid()\n\ndef unused():\n    return 1\n"
SOURCE = """\
import dataclasses, functools, re, torch
import helpers_of_gate as helpers
from hchunk.plugins import Router

SCALE, TABLE, MARKS, CACHE = 2.0, torch.tensor([1, 2]), {"a", "b", "c"}, {}
OPTIONS, WORD, h, calls = {"shift": [0.25]}, re.compile("ab"), "a notebook's own", 0

@dataclasses.dataclass
class Sizes:
    column: int = 0

@functools.cache
def offset(by=3):
    return OPTIONS["shift"][0] + by + len(MARKS) + len(WORD.pattern)

class Base(Router):
    power, count = 1, 0

    @property
    def gain(self):
        return f"{self.power:>{SCALE}}" and 5

class Gate(Base):
    def __init__(self, spec, *, temperature=1.0, act=torch.tanh):
        super().__init__(spec)
        self.times = spec.width or self.times

    @torch.no_grad()
    def forward(self, h, sequences):
        return helpers.squash(h[:, Sizes().column] * SCALE + offset() + TABLE[0] + self.pick(h))

    pick = staticmethod(lambda h: h.max())

    def remember(self):
        global calls
        calls += 1
        CACHE[calls] = Gate.uses = Gate.uses + 1

    uses, times = 0, 7
"""
numbers = itertools.count()


@pytest.fixture
def define(tmp_path, monkeypatch):
    """`define(old, new)` returns the class with that edit, from files in a new folder."""

    def define(old="", new=""):
        (folder := tmp_path / str(next(numbers))).mkdir()
        assert old in SOURCE + HELPERS
        for name, text in (("gate", SOURCE), ("helpers_of_gate", HELPERS)):
            (folder / f"{name}.py").write_bytes(text.replace(old, new).encode())
        monkeypatch.syspath_prepend(folder)
        monkeypatch.delitem(sys.modules, "helpers_of_gate", raising=False)
        return runpy.run_path(str(folder / "gate.py"), run_name=f"gate{folder.name}")

    return define


def hashed(scope):
    return code_hash(scope.get("Gate") or scope["Renamed"])


def test_an_edit_that_changes_no_computation_keeps_the_hash(define):
    edits = [
        ("", ""),
        ("\n", "\r\n"),
        ("\n", "  # a comment\n\n"),
        ("    ", "\t"),
        ("h, sequences):", 'h: torch.Tensor, sequences) -> "Tensor":\n        """A docstring."""'),
        ("class Gate(Base):", 'class Gate(Base):\n    """Its own."""\n    accepted_edits = {"a": "b"}'),
        ("h[:, Sizes().column] * SCALE", "(h[:,\n Sizes().column]*SCALE)"),
        ("temperature=1.0", "temperature=2.0"),  # A model stores its options.
        ("a notebook's own", "another"),
        ("return 1", "return 2"),
    ]
    assert {hashed(define(*edit)) for edit in edits} == {"fb6a649d647f"}  # Stored models depend on this value.


def test_any_edit_of_the_computation_changes_the_hash(define):
    edits = [
        ("", ""),
        ("* SCALE", "/ SCALE"),
        ("= 2.0", "= 3.0"),
        ("[1, 2]", "[0, 2]"),
        ('"c"', '"c", "d"'),
        ("0.25", "0.5"),
        ('"ab"', '"abc"'),
        ("int = 0", "int = 1"),
        ("by=3", "by=4"),
        ("= 1, 0", "= 2, 0"),
        ("0, 7", "0, 8"),
        ("and 5", "and 6"),
        ("torch.tanh", "torch.relu"),
        ("    @torch.no_grad()\n", ""),
        ("h.max()", "h.min()"),
        ("x.sigmoid()", "x.tanh()"),
        ("Router", "Chunker"),
    ]
    by_hash = {hashed(define(*edit)): edit for edit in edits}
    assert list(by_hash.values()) == edits


def test_a_notebooks_class_has_the_hash_of_the_same_code_in_a_file(define, monkeypatch):
    expected, scope = hashed(define()), {"__name__": "__main__"}
    for number, cell in enumerate(SOURCE.split("\n\nclass ")):
        cell, name = "class " * bool(number) + cell, f"<cell-{number}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
        exec(compile(cell, name, "exec"), scope)
    assert hashed(scope) == expected
    scope["Gate"].remember(None)
    assert hashed(scope) == expected
    scope["SCALE"] = 3.0
    assert hashed(scope) != expected


def test_the_hash_is_of_the_code_that_runs_and_not_of_its_file_now(define, tmp_path):
    before = hashed(scope := define())
    next(tmp_path.glob("*/gate.py")).write_text(SOURCE.replace("* SCALE", "// SCALE"))
    assert hashed(scope) == before
