"""The parts that a config can name (chunkers, blocks and auxiliary losses), and how one is built with its options."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import BaseModel, ValidationError, WrapValidator, create_model
from torch import Tensor, nn

from hchunk.config import ArmConfig, Section
from hchunk.config.base import validate
from hchunk.config.layout import blocks
from hchunk.errors import HchunkError, naming
from hchunk.model.plugins import registry
from hchunk.model.sequences import Chunks, Sequences
from hchunk.tokenizers import Ids

# A module's `optimizer_group` decides the optimiser and the learning rate of all the weights inside it.
OptimizerGroup = Literal["hidden", "embedding", "router", "other"]


class NetworkPart(nn.Module):
    """The base of chunkers, layers and auxiliary losses.

    The keyword-only arguments of a subclass's `__init__` are its options, which a config can set.
    """

    role: ClassVar[str]  # "chunker", "block" or "auxiliary loss"
    registered_as = ""
    build_again: Callable[[], "NetworkPart"]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    @property
    def title(self) -> str:
        """How an error names the part."""
        return f'the {self.role} "{self.registered_as}"'

    def flops(self, lengths: Ids) -> int:
        """Count the matrix products of one forward pass. The default is for a part that has none.

        Args:
            lengths: The length of each sequence, as a NumPy array.

        Returns:
            The FLOPs, at two for each multiply-add.
        """
        return 0


@dataclass(frozen=True)
class LossSpec:
    """What an auxiliary loss's `__init__` is given."""

    width: int  # of the outermost level
    vocab_size: int


@dataclass(frozen=True)
class Predictions:
    """What an auxiliary loss can read of one forward pass in training."""

    hidden: Tensor  # [T, D], what the head reads
    logits: Tensor  # [T, vocabulary]
    targets: Tensor  # [T], the unit to predict at each position; negative in padding
    sequences: Sequences
    chunks: list[Chunks]  # one a stage, outermost first


class AuxiliaryLoss(NetworkPart):
    """A term that training adds to the cross-entropy, and that no score includes.

    An arm takes one with `losses: {NAME: WEIGHT}`. The loss's own parameters are saved with the model.

    Args:
        spec: The model's width and vocabulary size.
    """

    role = "auxiliary loss"

    def __init__(self, spec: LossSpec) -> None:
        super().__init__(spec.width)

    def forward(self, predictions: Predictions) -> Tensor:
        """Compute the loss at each position. hchunk applies the weight, and leaves padding out.

        Args:
            predictions: The forward pass, with its targets.

        Returns:
            [T], the losses.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward.")


class PartName(NamedTuple):
    key: str  # the key of the arm's config that names the part
    role: str
    name: str


def named_parts(arm: ArmConfig) -> Iterator[PartName]:
    """Yield every chunker, block and auxiliary loss that an arm names."""
    stacks = {"layout": arm.layout.at_depth(1).stacks}
    if arm.chunker:
        yield PartName("chunker.kind", "chunker", arm.chunker.kind)
        if arm.chunker.entropy_model:
            stacks["chunker.entropy_model.layout"] = arm.chunker.entropy_model.layout.stacks
    for key, own in stacks.items():
        yield from (PartName(key, "block", letter) for letter in dict.fromkeys(blocks("".join(own))))
    yield from (PartName("losses", "auxiliary loss", name) for name in arm.losses)


def plugins_of(*arms: ArmConfig) -> list[str]:
    """The names of the plug-ins that these arms use."""
    named = (part for arm in arms for part in named_parts(arm))
    return list(dict.fromkeys(name for _, role, name in named if registry.is_plugin(registry.find(role, name))))


def with_options(arm: ArmConfig, prefix: str = "") -> ArmConfig:
    """Check that every part exists, and fill in its options, so that a stored model does not depend on defaults.

    `prefix` goes in front of the key that an error names.
    """
    options = {}
    for key, role, name in named_parts(arm):
        with naming(prefix + key):
            part = registry.find(role, name)
        options[name] = _options(part, arm.options.get(name, {}), f"{prefix}options.{name}").model_dump(mode="json")
    if unused := [name for name in arm.options if name not in options]:
        raise HchunkError(f"{prefix}options.{unused[0]}: this arm has no chunker, block or loss of that name.")
    return arm.model_copy(update={"options": {name: values for name, values in options.items() if values}})


def build(role: str, name: str, spec: object, options: Mapping[str, Mapping[str, Any]]) -> Any:
    """Build the part that is registered under `name`. `spec` is the first argument of its `__init__`."""
    kind = registry.find(role, name)
    part = _build_plugin(kind, name, spec, options) if registry.is_plugin(kind) else kind(spec)
    part.registered_as, part.build_again = name, partial(build, role, name, spec, options)
    return part


def _build_plugin(kind: Any, name: str, spec: object, options: Mapping[str, Mapping[str, Any]]) -> NetworkPart:
    """Build a plug-in with its options, and check that it has left its base class's attributes as they are."""
    base = next(base for base in kind.__mro__ if issubclass(base, NetworkPart) and not registry.is_plugin(base))
    # A model is sized and loaded on the meta device, where a plug-in's own constants would lose their values.
    with torch.device("cpu"):
        part = kind(spec, **dict(_options(kind, options[name], f"options.{name}")) if name in options else {})
        with torch.random.fork_rng(devices=[]):
            plain = base(spec)
    if "_modules" not in vars(part):
        raise HchunkError(f'the {kind.role} "{name}": its __init__ must call super().__init__ with its first argument.')
    for key, ours in (vars(plain) | dict(plain.named_buffers(recurse=False))).items():
        if not key.startswith("_") and repr(getattr(part, key)) != repr(ours):
            raise HchunkError(f'the {kind.role} "{name}": hchunk uses self.{key}. Give your own another name.')
    for tensor in (*part.parameters(), *part.buffers()):
        tensor.data = tensor.contiguous()  # safetensors saves only contiguous tensors.
    return part


def _options(part: type, given: Mapping[str, Any], key: str) -> BaseModel:
    """Validate the options that a config gives a part, and fill in the defaults.

    Each keyword-only argument is an option, unless its default is something that JSON cannot hold, such as a function.
    """
    fields: dict[str, Any] = {}
    for name, argument in inspect.signature(part).parameters.items():
        required = argument.default is argument.empty
        if argument.kind == argument.KEYWORD_ONLY and (required or _is_json(argument.default)):
            implied = Any if required or argument.default is None else type(argument.default)
            annotation = implied if argument.annotation is argument.empty else argument.annotation
            fields[name] = (
                Annotated[annotation, WrapValidator(_check_as_literal)],
                ... if required else argument.default,
            )
    if given and not fields:
        raise HchunkError(f"{key}: {part.__name__} has no options. They are the keyword-only arguments of __init__.")
    return validate(create_model("Options", __base__=Section, __module__=part.__module__, **fields), given, key)


def _is_json(value: object) -> bool:
    with suppress(TypeError, ValueError):
        return bool(json.dumps(value, allow_nan=False))
    return False


def _check_as_literal(value: Any, check: Callable[[Any], Any]) -> Any:
    """Validate an option. Text that spells a number or a boolean is read as that, if the annotation allows."""
    try:
        return check(literals(value))
    except ValidationError:
        return check(value)


def literals(value: Any) -> Any:
    """Return `value`, with each string that spells a number or a boolean converted, at any depth."""
    if isinstance(value, dict):
        return {key: literals(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literals(item) for item in value]
    with suppress(ValueError):
        if isinstance(value, str) and isinstance(found := json.loads(value.lower()), int | float) and _is_json(found):
            return found
    return value
