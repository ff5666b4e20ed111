"""A user's chunker, block or loss works as ours do, and one that would give a wrong number is refused."""

import json
import random
import re
import shutil
import subprocess
import sys
from types import ModuleType
from typing import Literal

import numpy as np
import pandas
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import hchunk
from hchunk import HchunkError
from hchunk.config import ArmConfig, ChunkerConfig
from hchunk.model.chunkers.base import ChunkerSpec
from hchunk.model.language_model import LanguageModel
from hchunk.model.plugins import registry
from hchunk.model.plugins.checks import check_plugins
from hchunk.model.sequences import pack
from hchunk.plugins import AuxiliaryLoss, Chunker, Layer, Linear, Router, Rule
from tests.generation.cases import both_ways
from tests.helpers import (
    ROOT,
    STORED,
    TINY_BPE,
    arm_keys,
    plan_of,
    prose,
    random_model,
    router_starts,
)

pytestmark = pytest.mark.usefixtures("no_plots")

GUIDE = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S))
ONE_ARM = ["arms.bpe=null", "arms.hnet.layout=[C1, [T1], C1]", "flops=3e8", "curve.points=1"]
ONE_ARM += ["arms.hnet.chunker.bytes_per_chunk=4"]
ALL_THREE = ["arms.hnet.layout=[S1, [T1], C1]", "arms.hnet.chunker.kind=gate", "arms.hnet.losses.logit=0.01"]
ONE_BLOCK = [*ONE_ARM, "arms.hnet={layout: [X1], width: 16, ngrams: []}", "flops=2e8", "checkpoint_every=2"]
SAMPLE = [np.frombuffer((prose(0) + "x = {}" + prose(1)).encode(), np.uint8)]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    monkeypatch.setattr(registry, "_files", [])
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def guide(config):
    """The code of the guide, as a plug-in file."""
    (file := config.with_name("guide.py")).write_text(GUIDE)
    return file


def training_rows(model):
    return pandas.read_csv(model / "metrics.csv").dropna(subset="train_bits_per_byte").to_dict("records")


def checked(part, **keys):
    name = "X" if issubclass(part, Layer) else "mine"
    registry._classes.pop(name, None)
    hchunk.register(name)(part)
    if issubclass(part, Chunker):
        keys = arm_keys("C", 1, name) | keys
    else:
        keys = (arm_keys(name, 0) if name == "X" else arm_keys("C", 1, losses={name: 1})) | keys
    return check_plugins(LanguageModel.build(ArmConfig.model_validate(keys), TINY_BPE, 96, "meta").network, SAMPLE)


def test_the_guides_plugins_train_export_and_are_named_when_missing(config, guide, tmp_path, cli):
    builtin, run = dict(registry._classes), tmp_path / "run"
    keys = [*ONE_ARM, *ALL_THREE, "arms.hnet.options.gate.temperature=0.5", "arms.hnet.frequent_units=null"]
    assert cli("train", config, *keys, "--plugin", guide, "--out", run).exit_code == 0
    rows = training_rows(run / "hnet")
    assert rows[-1]["train_bits_per_byte"] < 0.95 * rows[0]["train_bits_per_byte"]
    # The head starts at zero, so every logit does.
    assert rows[0]["logit_loss"] == pytest.approx(0.01 * np.log(256) ** 2, rel=1e-5)
    assert list(rows[0])[-3:] == ["ratio_loss", "guidance_loss", "logit_loss"]
    assert json.loads((run / "hnet/config.json").read_text())["arm"]["options"] == {"gate": {"temperature": 0.5}}

    (text := tmp_path / "notes.txt").write_text(prose(1, 30))
    starts = hchunk.load(run / "hnet").boundaries(text.read_text())
    shutil.copy(guide, run / "hnet/gate.py")
    for arguments in ("boundaries", run / "hnet", text), ("eval", run), ("generate", run / "hnet", "a"):
        registry._classes, registry._files = dict(builtin), []
        missing = cli(*arguments)
        assert missing.exit_code == 2
        assert re.search(r'config\.json: chunker\.kind: there is no chunker "gate" .* --plugin FILE', missing.stderr)
        assert cli(*arguments, "--plugin", guide).exit_code == 0
    assert json.loads(cli("boundaries", run / "hnet", text).stdout)["starts"] == starts


def test_a_stored_model_with_plugins_gives_the_same_numbers(guide):
    folder = STORED / "format-4-plugins"
    expected = json.loads((folder / "expected.json").read_text())
    registry.load_file(guide)
    model = hchunk.load(folder, device="cpu")
    assert model.score(expected["text"]).bits.sum() == pytest.approx(expected["bits"], rel=1e-5)
    assert router_starts(model, expected["text"]) == expected["starts"]


def test_a_rule_is_sized_by_its_own_starts_and_has_no_target(config, guide):
    registry.load_file(guide)
    keys = [*ONE_ARM, "arms.hnet.chunker={kind: lines, max_length: null}"]
    # The only line end is a document's last byte, so each window is one chunk.
    summary = hchunk.plan(config, keys, timed=False)
    assert 50 < summary.arms["hnet"].bytes_per_unit <= 64
    assert not [warning for warning in summary.warnings if "does nothing" in warning]


class Noisy(Router):
    def __init__(self, spec):
        super().__init__(spec)
        self.score = torch.nn.Linear(spec.width, 1)
        self.register_buffer("offset", torch.tensor(-1.0), persistent=False)

    def forward(self, h, sequences):
        logits = self.score(h)[:, 0] + self.offset
        return (logits + torch.randn_like(logits) if self.training else logits).sigmoid()

    def flops(self, lengths):
        return 2 * self.width * lengths.sum()


class NextButOne(AuxiliaryLoss):
    def __init__(self, spec):
        super().__init__(spec)
        self.head = Linear(spec.width, spec.vocab_size)

    def forward(self, predictions):
        later = predictions.targets.roll(-1).clamp(min=0)
        nats = F.cross_entropy(self.head(predictions.hidden), later, reduction="none")
        return nats * predictions.sequences.continues.roll(-1)

    def flops(self, lengths):
        return self.head.flops(lengths)


def test_random_plugins_with_weights_resume_exactly_and_score_without_noise(config, tmp_path, crash_at):
    hchunk.register("noisy")(Noisy)
    hchunk.register("later")(NextButOne)
    keys = [*ONE_ARM, "arms.hnet.chunker.kind=noisy", "arms.hnet.losses.later=0.3", "checkpoint_every=2"]
    state = torch.get_rng_state()
    results = hchunk.train(config, keys, out=tmp_path / "whole")
    assert torch.equal(state, torch.get_rng_state())
    with crash_at(4):
        hchunk.train(config, keys, out=tmp_path / "resumed")
    torch.manual_seed(1)
    hchunk.train(config, keys, out=tmp_path / "resumed")
    assert len({(tmp_path / run / "hnet/model.safetensors").read_bytes() for run in ("whole", "resumed")}) == 1
    rows = training_rows(tmp_path / "resumed/hnet")
    assert rows[-1]["later_loss"] < 0.98 * rows[0]["later_loss"]
    further = plan_of(config, *keys, f"arms.hnet.start_from.model={tmp_path}/whole/hnet")
    networks = further.arms["hnet"].initial_model().network, hchunk.load(tmp_path / "whole/hnet", device="cpu").module
    assert torch.equal(*(network.losses[0].head.weight for network in networks))
    assert (
        hchunk.evaluate(tmp_path / "whole")["arms"]["hnet"]["bits_per_byte"] == results["arms"]["hnet"]["bits_per_byte"]
    )


def test_an_arm_pays_for_its_plugins_products(guide):
    registry.load_file(guide)
    hchunk.register("later")(NextButOne)
    network = random_model(**arm_keys("S", 2, "gate", losses={"later": 1})).network
    with FlopCounterMode(display=False) as counter:
        output = network(pack([SAMPLE[0][:90]]))
    assert network.training_flops(output.levels) == 3 * (counter.get_total_flops() + 2 * 16 * 256 * 90)


class RunningMean(Layer):
    """It reads its whole window."""

    def forward(self, x, sequences):
        totals = x.double().cumsum(0)
        first = torch.arange(len(x)) - sequences.position
        return ((totals - totals[first] + x[first]) / (sequences.position[:, None] + 1)).float()


class ThreeBack(Chunker):
    def forward(self, h, sequences):
        return (h[:, 0] + sequences.earlier(h, 3)[:, 1] + sequences.earlier(sequences.ids, 2) % 2).sigmoid()


def test_generation_with_plugins_that_look_far_back_equals_the_full_forward_pass():
    hchunk.register("R")(RunningMean)
    hchunk.register("three")(ThreeBack)
    stepped, whole = both_ways(random_model(**arm_keys("R", 2, "three")))
    torch.testing.assert_close(stepped, whole, rtol=1e-4, atol=2e-4)
    assert stepped[1].unique().tolist() == [0, 1, 2]


def chunker(forward, base=Chunker):
    return type("Mine", (base,), {"forward": forward, "__module__": __name__})


def following(x):
    return torch.cat([x[1:], x[-1:]])


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, h, sequences: following(h)[:, 0].sigmoid(),
        lambda self, h, sequences: (h[:, 0] + 0.01 * following(h)[:, 0]).sigmoid(),
        lambda self, h, sequences: sequences.ids.roll(-1) == ord("{"),
        lambda self, h, sequences: F.cosine_similarity(h, h.roll(-1, 0)) > 0.99,
        lambda self, h, sequences: h[:, 0] > h[:, 0].median(),
        lambda self, h, sequences: (sequences.offsets.diff().max() - sequences.position) % 4 == 0,
        lambda self, h, sequences: (h[:, 0] - self.training * h[:, 0].mean()).sigmoid(),
        lambda self, h, sequences: (following(h)[:, 0] * (sequences.position > 80)).sigmoid(),
    ],
    ids=["next", "faintly", "rare byte", "threshold", "top k", "length", "in training", "late in a window"],
)
def test_a_router_that_sees_the_future_is_refused_by_name(forward):
    with pytest.raises(HchunkError, match='the chunker "mine": it looks ahead'):
        checked(chunker(forward))


def test_a_leak_behind_weights_that_start_at_zero_stops_a_run_before_it_writes(config, tmp_path):
    @hchunk.register("P")
    class Peek(Layer):
        def __init__(self, shape):
            super().__init__(shape)
            self.gain = torch.nn.Parameter(torch.zeros(()))

        def forward(self, x, sequences):
            return self.gain * following(x)

    with pytest.raises(HchunkError, match=r'arms\.bpe: the block "P": it looks ahead'):
        hchunk.train(config, ["arms.bpe.layout=[T3P1]"], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, h, sequences: F.pad(h[:, 0], (2, 0))[:-2].sigmoid(), "other windows of a batch"),
        (lambda self, h, sequences: torch.rand(len(h)), "draws random numbers outside training"),
        (lambda self, h, sequences: h[:, :1].sigmoid(), r"shape \[48\], not \[48, 1\]"),
        (lambda self, h, sequences: None, "not NoneType"),
        (lambda self, h, sequences: following(h)[:, 0] * torch.nan, "not finite"),
        (lambda self, h, sequences: (h[:, 0] + self.training * random.random()).sigmoid(), "two outputs"),
        (lambda self, h, sequences: h[:, 0], "probabilities from 0 to 1"),
        (lambda self, h, sequences: (h @ torch.ones(16)).sigmoid(), "states 0 FLOPs .* 96 positions, .* 3,072"),
    ],
)
def test_other_faults_are_named(forward, message):
    with pytest.raises(HchunkError, match=message):
        checked(chunker(forward))


def test_a_rule_that_looks_ahead_for_a_rare_phrase_is_refused():
    class Phrase(Rule):
        def starts(self, sequences):
            return (sequences.earlier(sequences.ids) == ord("{")) & (following(sequences.ids) == ord(prose(1)[0]))

    with pytest.raises(HchunkError, match="it looks ahead"):
        checked(Phrase)


def block(forward=lambda self, x, sequences: x, **state):
    """A block whose attributes the functions in `state` make. A plain tensor becomes a buffer, saved or not."""

    class Mine(Layer):
        def __init__(self, shape):
            super().__init__(shape)
            for name, make in state.items():
                if type(value := make(self)) is torch.Tensor:
                    self.register_buffer(name, value, persistent=name != "unsaved")
                else:
                    setattr(self, name, value)

    Mine.forward = forward
    return Mine


def ones(_):
    return torch.nn.Parameter(torch.full((16,), 0.01))


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (block(lambda self, x, _: self.variance.sqrt().sum() * following(x), variance=ones), "it looks ahead"),
        (block(lambda self, x, _: x * self.unsaved, unsaved=lambda _: torch.randn(16)), "saved and loaded"),
        (block(lambda self, x, _: x * self.sum.add_(1), sum=lambda _: torch.ones(())), "learns from the text"),
        (block(lambda self, x, _: x.double()), "is float64"),
        (block(a=ones, b=lambda self: self.a), "a and b share memory"),
        (block(width=lambda _: 3), r"hchunk uses self\.width"),
        (type("Bare", (Layer,), {"__init__": lambda *_: None}), r"must call super\(\)"),
        (type("Most", (block(),), {"flops": lambda _, lengths: lengths.max()}), "must sum over all"),
        (type("Each", (block(),), {"flops": lambda _, lengths: lengths}), "one number, not ndarray"),
        (block(lambda self, x, _: self.pair(x, x), pair=lambda _: torch.nn.Bilinear(16, 16, 16)), "counts 786,432"),
    ],
)
def test_a_block_that_would_be_scored_wrongly_or_not_saved_is_refused(part, message):
    with pytest.raises(HchunkError, match=f'the block "X": .*{message}'):
        checked(part)


def warming_up(self, x, sequences):
    if self.training and torch.is_grad_enabled():
        self.gain += 0.1
    return float(self.gain) * (following(x) if torch.is_tensor(self.gain) else x)


@pytest.mark.parametrize(("gain", "message"), [(torch.zeros, "it looks ahead"), (lambda _: 0.0, "saved and loaded")])
def test_what_only_training_brings_out_is_refused_afterwards_and_when_resumed(config, tmp_path, gain, message):
    hchunk.register("X")(block(warming_up, gain=lambda _: gain(())))
    for _ in range(2):
        with pytest.raises(HchunkError, match=f'hnet: after training, the block "X": {message}'):
            hchunk.train(config, ONE_BLOCK, out=tmp_path)
        assert {file.name[:7] for file in (tmp_path / "hnet").iterdir()} == {"checkpo", "metrics"}


def test_odd_tensors_are_saved_resumed_and_loaded_as_they_are(config, tmp_path, count_steps, crash_at):
    part = block(
        lambda self, x, _: x * (self.weight.sum(0) + self.unsaved.imag + self.mask.exp() + self.fine.float()),
        weight=lambda _: torch.nn.Parameter(torch.randn(16, 3).T),
        unsaved=lambda _: torch.tensor(1j),
        mask=lambda _: torch.tensor(-torch.inf),
        fine=lambda _: torch.tensor(0.1, dtype=torch.float64),
    )
    hchunk.register("X")(part)
    with crash_at(4):
        hchunk.train(config, ONE_BLOCK, out=tmp_path)
    taken = count_steps()
    arm = hchunk.train(config, ONE_BLOCK, out=tmp_path).arms["hnet"]
    assert len(taken) == arm.steps - 2
    (loaded,) = (
        found for found in hchunk.load(tmp_path / "hnet", device="cpu").module.modules() if isinstance(found, part)
    )
    assert (loaded.unsaved.item(), loaded.fine.item()) == (1j, 0.1)


def test_options_get_their_types_and_a_finished_run_with_them_opens_again(config, tmp_path):
    @hchunk.register("marks")
    class Marks(Rule):
        def __init__(self, spec, *, on=None, ids=(9,), size: Literal[1, 2] = 1, name="a", share=1e-5, act=F.gelu):
            super().__init__(spec)
            seen.append((on, ids, size, name, share, act))

        def starts(self, sequences):
            return sequences.ids == 32

    seen, options = [], "{on: false, ids: [32, 46], size: 2, name: 7}"
    keys = [*ONE_ARM, "arms.hnet.chunker={kind: marks}", f"arms.hnet.options.marks={options}", "flops=5e7"]
    results = hchunk.train(config, keys, out=tmp_path)
    assert set(seen) == {(False, (32, 46), 2, "7", 1e-5, F.gelu)}
    assert hchunk.train(config, keys, out=tmp_path) == hchunk.train(tmp_path / "config.yaml", out=tmp_path) == results
    with pytest.raises(HchunkError, match=r"differs in: arms\.hnet\.options\.marks\.size \(was 2, now 1\)"):
        hchunk.train(config, [*keys, "arms.hnet.options.marks.size=1"], out=tmp_path)


def attention(share):
    class Plain(Layer):
        def forward(self, x, sequences):
            rows = torch.arange(len(x))
            seen = (rows <= rows[:, None]) & (rows >= (rows - sequences.position)[:, None])
            return F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=seen)[0, 0]

        def flops(self, lengths):
            return share * 4 * self.width * (lengths**2).sum()

    return Plain


def test_causal_attention_pays_for_at_least_half_its_pairs_and_too_much_is_a_warning():
    assert checked(attention(0.5)) == checked(attention(1)) == []
    assert "gets less compute" in checked(attention(1.1))[0]
    with pytest.raises(HchunkError, match=r'the block "X": it states .* correct its flops'):
        checked(attention(0.45))


def test_a_loss_may_look_ahead_but_must_pay():
    assert checked(NextButOne) == []
    with pytest.raises(HchunkError, match='the auxiliary loss "mine": it states 0 FLOPs'):
        checked(type("Free", (NextButOne,), {"flops": AuxiliaryLoss.flops, "__module__": __name__}))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("chunker.kind=lerned", r'arms\.hnet\.chunker\.kind: there is no chunker "lerned" \(known: learned, stride'),
        ("chunker.kind=logit", 'there is no chunker "logit"'),
        ("layout=[Q1, [T1], C1]", r'arms\.hnet\.layout: there is no block "Q" \(known: T, t, W, w, m, M, C, S\)'),
        ("losses.y=1", 'there is no auxiliary loss "y"'),
        ("options.gate.temperatur=1", r'options\.gate: unknown key "temperatur"\. Did you mean "temperature"'),
        ("options.gate.temperature=hot", r"options\.gate: temperature: should be a valid number"),
        ("options.T.heads=2", r"options\.T: Attention has no options"),
        ("options.lines.x=2", r"options\.lines: this arm has no chunker, block or loss of that name"),
    ],
)
def test_a_mistake_in_naming_a_part_names_its_key(config, guide, override, message):
    registry.load_file(guide)
    with pytest.raises(HchunkError, match=message):
        hchunk.plan(config, ["arms.hnet.chunker.kind=gate", f"arms.hnet.{override}"])


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("learned", Noisy, "is taken by hchunk"),
        ("T", RunningMean, "is taken by hchunk"),
        ("t", RunningMean, "is taken by hchunk"),
        ("w", RunningMean, "is taken by hchunk"),
        ("noisy", ThreeBack, "is taken by tests.test_plugins.Noisy"),
        ("mean", RunningMean, "one letter"),
        ("a.b", Noisy, "letters, digits"),
        ("plain", torch.nn.Linear, "must be a subclass"),
        (Noisy, Noisy, "takes a name"),
    ],
)
def test_a_bad_registration_is_refused(name, part, message):
    hchunk.register("noisy")(Noisy)
    with pytest.raises(HchunkError, match=message):
        hchunk.register(name)(part)


def test_an_entry_point_is_loaded_only_when_a_config_names_it(config, tmp_path, monkeypatch):
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    entries = "[hchunk.plugins]\nevery-third = their_rule:Third\nbroken = no_such_module:Broken\n"
    (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text(entries)
    source = "import hchunk\nclass Third(hchunk.plugins.Rule):\n    def starts(self, s): return s.position % 3 == 0\n"
    (tmp_path / "their_rule.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    summary = hchunk.plan(config, [*ONE_ARM, "arms.hnet.chunker.kind=every-third"], timed=False)
    assert summary.arms["hnet"].bytes_per_unit == pytest.approx(3, rel=0.04)


@pytest.mark.parametrize("error", [ZeroDivisionError, FileNotFoundError])
def test_an_exception_in_a_plugin_keeps_its_traceback_even_under_the_compiler(config, tmp_path, monkeypatch, error):
    @hchunk.register("fails")
    class Fails(Rule):
        def starts(self, sequences):
            if torch.is_grad_enabled() and self.training:
                raise error("mine")
            return sequences.position % 3 == 0

    monkeypatch.setattr(Fails, "forward", torch.compiler.disable(Fails.forward))  # Puts the compiler on the traceback.
    with pytest.raises(error, match="mine") as raised:
        hchunk.train(config, [*ONE_ARM, "arms.hnet.chunker.kind=fails"], out=tmp_path / "run")
    assert raised.traceback[-1].name == "starts"


def test_a_plugin_file_that_cannot_be_loaded_says_why(config, tmp_path, cli):
    assert "nowhere.py: no such file" in cli("plan", config, "--plugin", "nowhere.py").stderr
    assert "is not a .py file" in cli("plan", config, "--plugin", config).stderr
    (tmp_path / "bad.py").write_text("\nopen('no such table')\n")
    assert 'bad.py", line 2' in cli("plan", config, "--plugin", tmp_path / "bad.py").stderr


SCRIPT = """
import sys, hchunk, torch
@hchunk.register("gate")
class Gate(hchunk.plugins.Router):
    def forward(self, h, sequences):
        return torch.sigmoid(h[:, 0])
print("it ran")
hchunk.sweep(sys.argv[1], sys.argv[3:], out=sys.argv[2])
"""


@pytest.mark.slow
def test_a_sweep_carries_a_class_from_an_unguarded_script_to_its_workers(config, tmp_path):
    arguments = [sys.executable, "-c", SCRIPT, config, tmp_path / "sweep", *ONE_ARM, "arms.hnet.chunker.kind=gate"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert (done.stdout, "it ran" in done.stderr) == ("it ran\n", False)
    summary = json.loads((tmp_path / "sweep/sweep.json").read_text())
    assert [point["error"] for point in summary["points"]] == [None]
    # The worker must have trained this very class, so the same run in this process gives the same score.
    exec(SCRIPT.partition("print")[0], {"__name__": "__main__"})
    here = hchunk.train(config, [*ONE_ARM, "arms.hnet.chunker.kind=gate"], out=tmp_path / "here")
    assert summary["ranking"][0]["bits_per_byte"] == pytest.approx(here.arms["hnet"].bits_per_byte, rel=1e-6)


def test_a_class_from_a_script_can_be_compiled_in_a_child_process(monkeypatch):
    exec(SCRIPT.partition("print")[0], {"__name__": "__main__"})
    bundle = registry.Bundle.of(["gate"])
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    bundle.install()
    gate, h = registry.find("chunker", "gate")(ChunkerSpec(8, 0, 2, ChunkerConfig())), torch.randn(5, 8)
    compiled = torch.compile(lambda h: gate(torch.relu(h), None), backend="eager", fullgraph=True)
    assert torch.equal(compiled(h), h[:, 0].relu().sigmoid())


def test_a_changed_plugin_is_refused_by_name_until_the_edit_is_accepted(config, tmp_path, crash_at):
    builtin, run, stopped = dict(registry._classes), tmp_path / "run", tmp_path / "stopped"
    keys = [*ONE_ARM, "arms.hnet.chunker.kind=gate", "flops=1e8", "checkpoint_every=1", "data.max_bytes=10000"]

    def load(name, source):
        registry._classes, registry._files = dict(builtin), []
        (tmp_path / name).write_text(source)
        registry.load_file(tmp_path / name)

    load("secret-project.py", GUIDE)
    hchunk.train(config, keys, out=run)
    with crash_at(2):
        hchunk.train(config, keys, out=stopped)
    converted = [hchunk.convert(run / "hnet", out=tmp_path / to, to=to) for to in ("hchunk", "transformers")]
    record, card = json.loads((run / "commands.jsonl").read_text()), (run / "hnet/README.md").read_text()
    assert f"--plugin {tmp_path}/secret-project.py" in record["command"]
    assert f"the chunker `gate` (hash `{record['plugins']['gate']}`)" in card
    assert not [file for file in run.glob("hnet/*") if b"secret-project" in file.read_bytes()]

    load("edited.py", edited := GUIDE.replace("/ self.temperature", "* self.temperature"))
    for use in (
        lambda: hchunk.load(run / "hnet"),
        lambda: hchunk.load(converted[0]),
        lambda: hchunk.convert(converted[1], out=tmp_path / "back"),
        lambda: hchunk.evaluate(run),
        lambda: hchunk.train(config, keys, out=run),
        lambda: hchunk.train(config, keys, out=stopped),
        lambda: hchunk.train(run, ["flops=2e8"], out=tmp_path / "more"),
    ):
        with pytest.raises(HchunkError, match='the chunker "gate" has changed since training') as refusal:
            use()

    line = str(refusal.value).rpartition("to Gate: ")[2]
    load("accepted.py", accepted := edited.replace("class Gate(Router):", f"class Gate(Router):\n    {line}"))
    hchunk.train(config, keys, out=stopped)
    assert hchunk.load(run / "hnet").score("a").bits == hchunk.load(stopped / "hnet").score("a").bits
    load("again.py", accepted.replace("* self.temperature", "- self.temperature"))
    with pytest.raises(HchunkError, match="has changed since training"):
        hchunk.load(run / "hnet")


@pytest.mark.slow
def test_an_arm_that_diverged_starts_again_once_its_plugin_is_edited(config, tmp_path, caplog):
    caplog.set_level("INFO", "hchunk")
    builtin, keys = dict(registry._classes), [*ONE_ARM, "arms.hnet.chunker.kind=gate", "training.adamw_lr=1e30"]
    for number, (sign, resumes) in enumerate([("/", False), ("/", True), ("*", False)]):
        registry._classes = dict(builtin)
        (file := tmp_path / f"{number}.py").write_text(GUIDE.replace("/ self.temperature", f"{sign} self.temperature"))
        registry.load_file(file)
        caplog.clear()
        with pytest.raises(HchunkError, match="is not finite at step"):
            hchunk.train(config, keys, out=tmp_path / "run")
        assert ("Resuming hnet" in caplog.text) == resumes


def test_a_child_process_is_told_the_hash_of_a_class_whose_source_it_lacks(monkeypatch, caplog):
    cell = SCRIPT.partition("print")[0]
    with monkeypatch.context() as notebook:
        notebook.setattr(sys.modules["__main__"], "_ih", [cell], raising=False)
        exec(cell, {"__name__": "__main__"})
        known, bundle = registry.hashes(["gate"]), registry.Bundle.of(["gate"])
    monkeypatch.setattr(registry, "_hashes", {})
    registry.require_unchanged(known)
    assert 'The chunker "gate" has no source here' in caplog.text
    bundle.install()
    assert registry.hashes(["gate"]) == known != {"gate": None}
