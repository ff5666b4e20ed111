"""Data and plain functions that several folders of tests share. What needs set-up is a fixture in conftest.py."""

import csv
import json
import random
import threading
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hchunk.config import ArmConfig, TokenizerConfig
from hchunk.config.resolve import resolve
from hchunk.data.corpus.windows import cut
from hchunk.model.language_model import BYTES, LanguageModel
from hchunk.runs.planning import make_plan
from hchunk.support.files import FORMAT_VERSION
from hchunk.tokenizers import make_tokenizer
from hchunk.training.paths.setup import Setup

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored"
STORED_RUN = STORED / "format-2"  # A finished run of the arms bpe and hnet, for tests that need no fresh one.
FORMATS = range(1, FORMAT_VERSION + 1)

REFERENCE = Setup(device_type="cpu", path="reference", precision="float32")

AWKWARD = {
    "crlf": b"one\r\ntwo\r\n\r\n" * 9,
    "nul": b"\0a\0\0b\0" * 20,
    "fe-ff": b"\xff\xfe\xff x\xfe" * 20,
    "emoji": "👩‍👩‍👧 🙂🙂 ok".encode() * 6,
    "chinese": "學而時習之不亦說乎".encode() * 8,
    "invalid": b"caf\xe9 \xe4\xb8 \x80\x80\x80\x80\x80 \xed\xa0\xbd \xf0\x9f" * 6,
    "special": b"<|endoftext|><s></s>[UNK]",
    "one-byte": b"x",
}


_spelling = random.Random(0)
LEXICON = ["".join(_spelling.choices("etaoinshrdlu", k=_spelling.randint(2, 7))) for _ in range(120)]


def prose(seed, words=400):
    """Made-up words with Zipf frequencies: enough structure for a tiny model to learn."""
    return " ".join(random.Random(seed).choices(LEXICON, [1 / rank for rank in range(1, 121)], k=words)) + ".\n"


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"id": f"d{n}", "text": text}) + "\n" for n, text in enumerate(texts)))
    return path


def write_config(folder):
    write_jsonl(folder / "corpus.jsonl", [prose(seed, 120) for seed in range(240)])
    (folder / "tiny.yaml").write_text(f"""
data: {{train: {folder / "corpus.jsonl"}}}
flops: 2e9
context: 64
device: cpu
curve: {{points: 3, max_bytes: 2000}}
training: {{batch_size: 8}}
arms:
  bpe:
    tokenizer: {{kind: bpe, vocab_size: 320}}
    layout: [T3]
    width: [32]
  hnet:
    layout: [C1, [T*], W1]
    width: [16, 32]
    attention_window: 8
""")
    return folder / "tiny.yaml"


# Overrides that make a run of that config as short as it can usefully be.
SHALLOW = ["flops=1e8", "curve.points=1", "arms.bpe.layout=[T1]", "arms.hnet.layout=[C1, [T1], C1]"]
SMALL = [*SHALLOW, "data.max_bytes=10000"]


def plan_of(config, *overrides):
    """Return the trainer's own plan, for tests that need its models or windows. `hchunk.plan` gives only sizes."""
    return make_plan(resolve(config, overrides))


# The ids of these characters include some whose last eight bits are those of a continuation byte.
HANZI = "".join(map(chr, range(0x4E00, 0x4E00 + 200)))
TINY_BPE = make_tokenizer(TokenizerConfig(vocab_size=320), [prose(0, 2000).encode()])


def random_model(context=96, alphabet=BYTES, **keys):
    """Return a model whose every weight is random, since the zeros that training starts from would hide a leak.

    Its recipe is `hashed` unless `keys` name another: with no controller or copying, a test adds only what it is about.
    """
    arm = ArmConfig.model_validate(
        {"recipe": "hashed", "ngram_rows": 97, "attention_window": 5, "state_size": 8} | keys
    )
    torch.manual_seed(0)
    model = LanguageModel.build(arm, TINY_BPE, context, "cpu", alphabet)
    with torch.no_grad():
        for weight in model.network.parameters():
            weight.add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5)
        # Without their identity, routers keep over half the positions, so that even a third stage has several chunks.
        for stage in model.network.stages():
            if hasattr(stage.chunker, "key"):
                stage.chunker.key.sub_(1.2 * torch.eye(len(stage.chunker.key)))
            if controller := getattr(stage.chunker, "controller", None):
                controller.threshold.fill_(0.3 if hasattr(stage.chunker, "key") else 5.05)
    model.select(model.tokenizer.encode([prose(0).encode()]))
    return model


def arm_keys(block, stages, chunker="learned", pooling="select", **keys):
    layout = [f"{block}1"]
    for _ in range(stages):
        layout = [f"{block}1", layout, f"{block}1"]
    if stages:
        rate = None if chunker == "space" else 2.0**stages
        keys["chunker"] = {"kind": chunker, "pooling": pooling, "bytes_per_chunk": rate}
    return {"layout": layout, "width": [16, 24, 24, 32][: stages + 1], **keys}


# An output table whose slots are sometimes too few and sometimes too many, and a head in two steps.
OUTPUTS = {"recipe": "lean-lookup", "output_rows": 300, "output_slots": 5, "frequent_units": 6}
CONTROLLED = arm_keys("C", 2) | {"chunker": {"bytes_per_chunk": 4, "controller": True, "max_length": 3}}


class Dtypes(TorchDispatchMode):
    """Notes the type of every tensor that an operator gives."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keys=None):
        result = operator(*arguments, **(keys or {}))
        self.found |= {leaf.dtype for leaf in tree_leaves(result) if torch.is_tensor(leaf)}
        return result


def positions(lengths):
    return torch.cat([torch.arange(length) for length in lengths])


def router_starts(model, text):
    """The router's own starts with each window of training read alone, as the files in tests/stored have them."""
    edges = cut(text := text.encode(), model.module.context)
    found = [(at, model.boundaries(text[at:end], shift=0)) for at, end in pairwise(edges)]
    return [[at + start for at, own in found for start in own[stage]] for stage in range(len(found[0][1]))]


def snapshot(folder):
    """Return the content of each file under the folder, by its relative path."""
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def metrics_of(model):
    """Return the rows of a model's metrics.csv as numbers, without the empty cells."""
    with (model / "metrics.csv").open(newline="") as file:
        return [{key: float(cell) for key, cell in row.items() if cell} for row in csv.DictReader(file)]


def assert_same_run(run, whole):
    """Assert that two runs have the same files, and the same weights and metrics but for the seconds."""
    ours, theirs = snapshot(run), snapshot(whole)
    assert set(ours) == set(theirs)
    for arm in ("bpe", "hnet"):
        assert ours[f"{arm}/model.safetensors"] == theirs[f"{arm}/model.safetensors"]
        a, b = ([row | {"seconds": 0} for row in metrics_of(folder / arm)] for folder in (run, whole))
        assert a == b


def shake(folder):
    """Edit the weights of a model's folder, and leave its checksums as they were."""
    weights = load_file(folder / "model.safetensors")
    scaled = {name: 1.5 * weight for name, weight in weights.items() if weight.is_floating_point()}
    save_file(weights | scaled, folder / "model.safetensors")


class Inline:
    """A stand-in for a worker, which does its jobs in this process. Such workers take turns."""

    turn = threading.Lock()

    def __init__(self, *arguments, **keys):
        self.process = self

    def run(self, job, advance, relay=None):
        with self.turn:
            return job(advance)

    stop = close = wait = poll = lambda self: None


def make_uniform(model):
    """Zero a loaded model's weights, so that it guesses uniformly. With only a zero head, it would still copy."""
    for weight in model.module.parameters():
        torch.nn.init.zeros_(weight)
    model.module.groups = None  # A group would be as likely as one frequent unit.
    return model
