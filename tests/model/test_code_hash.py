"""A plug-in's hash changes with what it computes, and with nothing else."""

import importlib
import itertools
import subprocess
import sys

import pytest

from hchunk.model.plugins import registry
from hchunk.model.plugins.code_hash import code_hash

HELPERS = "GAIN = 4\n\ndef squash(x):\n    return x.sigmoid()\n\ndef unused():\n    return 1\n"
SOURCE = """\
import dataclasses, functools, random, torch
import hchunk, helpers_of_gate as helpers
from helpers_of_gate import GAIN as LOUDNESS
from hchunk.plugins import Chunker, Router

SCALE, TABLE = 2.0, torch.tensor([1, 2])
for at in range(1):
    TABLE[at] += 6
OPTIONS = {"shift": [0.25]}
OPTIONS["more"] = 9
h = "a notebook's own"
# No two processes agree on these values.
MARKS, NOISE, PLACE, CACHE = list({"a", "b", "c"}), random.random(), __name__, {}

@dataclasses.dataclass
class Sizes:
    column: int = 0

@functools.cache
def offset(by=3):
    return OPTIONS["shift"][0] + by + len(MARKS) + LOUDNESS

class Base(Router):
    power, count = 1, 0

    @property
    def gain(self):
        return f"{self.power:>{SCALE}}" and 5

class Gate(Base):
    def __init__(self, spec, *, temperature=1.0, act=torch.tanh):
        super().__init__(spec)

    @torch.no_grad()
    def forward(self, h, sequences):
        return helpers.squash(h[:, Sizes().column] * SCALE + offset() + TABLE[0] + self.pick(h))

    pick = staticmethod(lambda h: h.max())

    def remember(self):
        CACHE[PLACE] = Gate.count = NOISE

if __name__ == "__main__":
    flops = 1e9
    Gate.power = 1
"""
HASH = "2d8457e0994f"  # Stored models depend on this value.
numbers = itertools.count()


@pytest.fixture
def define(tmp_path, monkeypatch):
    """`define(old, new)` returns the class with that edit, from files in a new folder."""
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))

    def define(old="", new=""):
        (folder := tmp_path / (name := f"gate{next(numbers)}")).mkdir()
        assert old in SOURCE + HELPERS
        for file, text in ((name, SOURCE), ("helpers_of_gate", HELPERS)):
            (folder / f"{file}.py").write_bytes(text.replace(old, new).encode())
        monkeypatch.syspath_prepend(folder)
        monkeypatch.delitem(sys.modules, "helpers_of_gate", raising=False)
        return importlib.import_module(name).Gate

    return define


def test_an_edit_that_changes_no_computation_keeps_the_hash(define):
    edits = [
        ("", ""),
        ("\n", "\r\n"),
        ("\n", "  # a comment\n\n"),
        ("    ", "\t"),
        ("h, sequences):", 'h: h, sequences) -> "Tensor":\n        """A docstring."""'),
        ("OPTIONS = ", "OPTIONS: dict = "),
        ("class Gate(Base):", 'class Gate(Base):\n    """Its own."""\n    accepted_edits = {"a": "b"}'),
        ("class Gate", '@hchunk.register("gate")\nclass Gate'),
        ("h[:, Sizes().column] * SCALE", "(h[:,\n Sizes().column]*SCALE)"),
        ("temperature=1.0", "temperature=2.0"),  # A model stores its options.
        ("a notebook's own", "another"),
        ("1e9", "2e9"),
    ]
    assert {edit: code_hash(define(*edit)) for edit in edits} == dict.fromkeys(edits, HASH)
    assert code_hash(define("return 1", "return 2")) == HASH


def test_any_edit_of_the_computation_changes_the_hash(define):
    edits = [
        ("", ""),
        ("* SCALE", "/ SCALE"),
        ("= 2.0", "= 3.0"),
        ("[1, 2]", "[0, 2]"),
        ("range(1)", "range(2)"),
        ('"c"', '"c", "d"'),
        ("0.25", "0.5"),
        ("= 9", "= 8"),
        ("GAIN = 4", "GAIN = 5"),
        ("int = 0", "int = 1"),
        ("by=3", "by=4"),
        ("= 1, 0", "= 2, 0"),
        ("Gate.power = 1", "Gate.power = 2"),
        ("and 5", "and 6"),
        ("torch.tanh", "torch.relu"),
        ("    @torch.no_grad()\n", ""),
        ("h.max()", "h.min()"),
        ("x.sigmoid()", "x.tanh()"),
        ("(Router)", "(Chunker)"),
    ]
    by_hash = {code_hash(define(*edit)): edit for edit in edits}
    assert list(by_hash.values()) == edits


def test_the_hash_is_of_the_code_that_was_registered_and_not_of_its_file_or_state_now(define, tmp_path):
    registry.register("gate")(gate := define())
    gate.remember(None)
    next(tmp_path.glob("*/gate*.py")).write_text(SOURCE.replace("* SCALE", "// SCALE"))
    assert registry.hashes(["gate"]) == {"gate": HASH} != {"gate": code_hash(gate)}


def test_a_class_inside_a_function_counts_without_that_function(define):
    def hashed(body, rest):
        made = (
            f"def make():\n    class Gate(Base):\n        size = {body}\n    {rest}\n    return Gate\nGate = make()\n"
        )
        return code_hash(define("if __name__", f"{made}if __name__"))

    assert hashed(1, "a = 1") == hashed(1, "a = 2") != hashed(2, "a = 1")


NOTEBOOK = """
import sys
from IPython import InteractiveShell
from hchunk.model.plugins.registry import hashes

shell = InteractiveShell.instance()
for cells in sys.argv[1:]:
    for cell in cells.split("\\n\\n\\n"):
        shell.run_cell(cell, store_history=True)
    print("hash", hashes(["gate"])["gate"])
"""


@pytest.mark.slow
def test_a_notebooks_class_has_the_hash_of_the_same_code_in_a_file_and_follows_later_cells(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    (tmp_path / "helpers_of_gate.py").write_text(HELPERS)
    cells = SOURCE.replace("class Gate", '@hchunk.register("gate")\nclass Gate').replace("\n\nclass", "\n\n\nclass")
    steps = [cells, "SCALE = 3.0", f"not Python!\n\n\n{cells}", "class Gate: ..."]
    done = subprocess.run([sys.executable, "-c", NOTEBOOK, *steps], cwd=tmp_path, capture_output=True, text=True)
    found = [line.split()[-1] for line in done.stdout.splitlines() if line.startswith("hash")]
    assert [one == HASH for one in found] == [True, False, True, True], done.stderr
