"""Find an official H-Net's tensors in a checkpoint, and rename them for hchunk's network.

No code from the file is run. Where possible, the tensors are views of the mapped file and not copies.
"""

import logging
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from hchunk.errors import HchunkError, naming
from hchunk.integrations.official_config import OfficialConfig
from hchunk.kernels.convolution import TAPS
from hchunk.model.blocks import Stack
from hchunk.model.blocks.attention import Attention
from hchunk.model.blocks.base import MLP
from hchunk.model.blocks.mamba import Mamba
from hchunk.model.network import Network
from hchunk.model.stage import Innermost, Stage
from hchunk.support.files import utf8_path

log = logging.getLogger("hchunk")

START_BYTE = 254  # The official models read this byte in front of each text. It never occurs in UTF-8.
MAX_NAMED = 3  # how many missing or extra tensors an error lists
EMBEDDING = "embeddings.weight"  # Every official model has one, so what stands before this name is a model's prefix.
# torch.compile, DDP, FSDP, activation checkpointing and Lightning put these into names, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|model|_\w+_wrapped_module|_forward_module)\.")
# Where trainers keep the model itself, as opposed to an average of it or the optimiser's moments.
_USUAL_PLACE = re.compile(r"(((model_?)?state(_dict)?|net|network|weights)\.)*")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the model's state dict, under the official code's names."""
    models = list(_models(_load(path), "", set()))
    if not models:
        raise HchunkError(f'{path}: has no tensor whose name ends in "{EMBEDDING}", so it holds no official H-Net.')
    usual = [(place, own) for place, own in models if _USUAL_PLACE.fullmatch(_WRAPPERS.sub("", place))] or models
    places = ", ".join(place + EMBEDDING for place, _ in usual)
    weights: dict[str, Tensor] = {}
    # A trainer may hold one model twice, with and without a wrapper.
    for name, tensor in (entry for _, own in usual for entry in own):
        if (first := weights.setdefault(name, tensor)) is not tensor and not first.equal(tensor):
            raise HchunkError(f"{path}: has several models, at {places}, whose {name} differs. Save just one of them.")
    if len(usual) < len(models):
        log.info("%s has several sets of weights. Taking the one with %s", path, places)
    return {name: tensor.detach() for name, tensor in weights.items()}


def _models(content: object, place: str, seen: set[int]) -> Iterator[tuple[str, list[tuple[str, Tensor]]]]:
    """Yield the place and the named tensors of each model, at any depth of dicts and lists."""
    if not isinstance(content, dict | list | tuple) or id(content) in seen:
        return
    seen.add(id(content))
    items = list(content.items() if isinstance(content, dict) else enumerate(content))
    tensors = [(_WRAPPERS.sub("", str(key)), value) for key, value in items if isinstance(value, Tensor)]
    prefixes = sorted({name.removesuffix(EMBEDDING) for name, _ in tensors if f".{name}".endswith(f".{EMBEDDING}")})
    for prefix in prefixes:
        inner = tuple(other for other in prefixes if len(other) > len(prefix))
        own = [(name, tensor) for name, tensor in tensors if name.startswith(prefix) and not name.startswith(inner)]
        yield place + prefix, [(name.removeprefix(prefix), tensor) for name, tensor in own]
    for key, value in items:
        yield from _models(value, f"{place}{key}.", seen)


class _Placeholder:
    """Stands in for each class or function that `weights_only` does not know, such as that of a trainer's options.

    Calling it gives an OrderedDict, the one type to which torch's unpickler gives both entries and attributes.
    """

    def __new__(cls, *arguments: object) -> Any:
        made: OrderedDict[object, object] = OrderedDict()
        made.__dict__ = _NoAttributes()
        return made


class _NoAttributes(dict[str, object]):
    def update(self, *state: Any, **more: Any) -> None:
        """Drop an object's state, which need not be a dict."""


def _load(path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            with utf8_path(path) as file:
                return load_file(file)
        zipped = zipfile.is_zipfile(path)
        unknown = get_unsafe_globals_in_checkpoint(path) if zipped else []
        with safe_globals(
            [((lambda *_: []) if name == "collections.deque" else _Placeholder, name) for name in unknown]
        ):
            return torch.load(path, "cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise HchunkError(f"{path}: {_why_unreadable(path, error)}") from error


def _why_unreadable(path: Path, error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot be read ({error.strerror})."
    if isinstance(error, pickle.UnpicklingError) and (refused := re.search(r"GLOBAL (\S+)", str(error))):
        return (
            f"holds {refused[1]}, which is more than tensors, and loading it could run code. "
            "If you trust the file, load it yourself, and save just its tensors."
        )
    if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path):
        return "has a pickle that weights_only=True refuses. Save just its tensors, with torch.save's default protocol."
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            return 'is a Git LFS pointer, not the file itself. Run "git lfs pull".'
    return f"is cut short, damaged or not a file of torch.save ({type(error).__name__})."


def our_weights(path: Path, config: OfficialConfig, network: Network) -> dict[str, Tensor]:
    """Return the state dict for `network`, which is on the meta device.

    Raise `HchunkError` if a tensor of the checkpoint is missing, left over or of the wrong shape.
    """
    translation = _Translation(read_checkpoint(path), config)
    with naming(str(path)):
        translation.network(network)
        translation.check()
    return {name: translation.found[id(tensor)] for name, tensor in network.state_dict(keep_vars=True).items()}


class _Translation:
    """Collects hchunk's tensors from the official ones. A method takes an hchunk module and its official name."""

    def __init__(self, theirs: dict[str, Tensor], config: OfficialConfig) -> None:
        self.theirs, self.config = theirs, config
        self.found: dict[int, Tensor] = {}  # by the identity of our tensor
        self.addresses: set[int] = set()
        self.missing: list[str] = []

    def network(self, network: Network) -> None:
        embedding = self.take(EMBEDDING, network.head.weight.shape)
        if self.config.tie_embeddings:  # safetensors stores a shared tensor once.
            self.theirs.setdefault("lm_head.weight", embedding)
        self.put(network.embedding.units, torch.cat([embedding[START_BYTE, None], embedding]))
        self.copy("lm_head.weight", network.head.weight)
        tied = self.config.tie_embeddings and not self.missing
        if tied and not torch.equal(embedding, self.found[id(network.head.weight)]):
            raise HchunkError("lm_head.weight differs from embeddings.weight, though the config has tie_embeddings.")
        self.stage(network.stage, "backbone")

    def stage(self, stage: Stage | Innermost, name: str) -> None:
        if isinstance(stage, Innermost):
            self.stack(stage.stack, f"{name}.main_network", stage.level)
            return
        router, inner = stage.chunker, f"{name}.main_network"
        self.stack(stage.encoder, f"{name}.encoder", stage.level)
        self.copy(f"{name}.routing_module.q_proj_layer.weight", router.get_parameter("query"))
        self.copy(f"{name}.routing_module.k_proj_layer.weight", router.get_parameter("key"))
        # A checkpoint has no statistics of the previous step, so these are a new router's.
        self.put(router.get_buffer("share"), torch.tensor(1 / router.rate))
        self.put(router.get_buffer("threshold"), torch.tensor(0.0))
        for padding in stage.widen.parameters():
            self.copy(f"{inner}.pad_dimension", padding)
        self.stage(stage.inner, inner)
        self.copy(f"{name}.residual_proj.weight", stage.skip.weight)
        self.copy(f"{name}.residual_proj.bias", stage.skip.bias)
        self.stack(stage.decoder, f"{name}.decoder", stage.level)

    def stack(self, stack: Stack, name: str, level: int) -> None:
        for number, block in enumerate(stack.blocks):
            at = f"{name}.layers.{number}"
            for place, (norm, layer) in enumerate(zip(block.norms, block.layers, strict=True), 1):
                self.copy(f"{at}.norm{place}.weight", norm.weight)
                self.layer(layer, at, level)
        self.copy(f"{name}.rmsnorm.weight", stack.norm.weight)

    def layer(self, layer: nn.Module, name: str, level: int) -> None:
        match layer:
            case MLP():
                self.copy(f"{name}.mlp.fc1.weight", layer.up.weight, layer.gate.weight)
                self.copy(f"{name}.mlp.fc2.weight", layer.out.weight)
            case Attention():
                self.copy(f"{name}.mixer.Wqkv.weight", layer.query.weight, layer.key.weight, layer.value.weight)
                self.copy(f"{name}.mixer.out_proj.weight", layer.out.weight)
            case Mamba():
                self.mamba(layer, f"{name}.mixer", self.config.taps(level))

    def mamba(self, layer: Mamba, name: str, taps: int) -> None:
        self.copy(f"{name}.in_proj.weight", layer.gate.weight, layer.inputs.weight, layer.step.weight)
        # Their last tap reads the current position, and our first does. Taps that they lack are zero.
        filters = self.take(f"{name}.conv1d.weight", (layer.inputs.out_features, 1, taps))
        self.put(layer.convolution.taps, F.pad(filters[:, 0].flip(1), (0, TAPS - taps)).T)
        self.copy(f"{name}.conv1d.bias", layer.convolution.get_parameter("bias"))
        self.copy(f"{name}.dt_bias", layer.step_bias)
        self.copy(f"{name}.A_log", layer.log_rate)
        self.copy(f"{name}.D", layer.direct)
        self.copy(f"{name}.norm.weight", layer.norm.weight)
        self.copy(f"{name}.out_proj.weight", layer.out.weight)

    def copy(self, name: str, *ours: Tensor) -> None:
        """Take the official tensor `name`, and split its rows among these tensors of ours."""
        rows = [len(tensor) for tensor in ours]
        for tensor, part in zip(ours, self.take(name, (sum(rows), *ours[0].shape[1:])).split(rows), strict=True):
            self.put(tensor, part)

    def put(self, ours: Tensor, value: Tensor) -> None:
        """Record the value of one of our tensors. Shared memory is copied, since safetensors cannot save it."""
        value = value.contiguous()
        self.found[id(ours)] = value.clone() if value.data_ptr() in self.addresses else value
        self.addresses.add(value.data_ptr())

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Remove an official tensor from those that are left, check it, and return it."""
        if (tensor := self.theirs.pop(name, None)) is None:
            self.missing.append(name)  # `check` reports all the missing names together.
            return torch.empty(shape, device="meta")
        if tensor.shape != shape:
            raise HchunkError(f"{name} has the shape {list(tensor.shape)}, and the config needs {list(shape)}.")
        if tensor.dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
            raise HchunkError(f"{name} holds {tensor.dtype}, and a weight is a float of 16 bits or more.")
        if tensor.layout != torch.strided or tensor.is_meta or not tensor.isfinite().all():
            raise HchunkError(f"{name} is not an ordinary tensor of finite numbers.")
        return tensor

    def check(self) -> None:
        faults = []
        for kind, names in (("Missing", self.missing), ("Extra", list(self.theirs))):
            if names:
                more = f" and {len(names) - MAX_NAMED:,} more" * (len(names) > MAX_NAMED)
                faults.append(f"{kind}: {', '.join(names[:MAX_NAMED])}{more}.")
        if faults:
            raise HchunkError(f"does not fit its config. {' '.join(faults)}")
