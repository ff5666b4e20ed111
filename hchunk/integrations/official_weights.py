"""The tensors of an official H-Net checkpoint, under our names. They are views of the mapped file, and not copies."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.errors import HchunkError, naming
from hchunk.integrations.checkpoint_file import EMBEDDING, read_checkpoint
from hchunk.integrations.official_config import OfficialConfig
from hchunk.kernels.convolution import TAPS
from hchunk.model.blocks import Stack
from hchunk.model.blocks.attention import Attention
from hchunk.model.blocks.mamba import Mamba
from hchunk.model.blocks.mlp import MLP
from hchunk.model.network import Network
from hchunk.model.stage import Innermost, Stage

START_BYTE = 254  # The official models read it in front of each text. It never occurs in UTF-8.
MAX_NAMED = 3


def our_weights(path: Path, config: OfficialConfig, network: Network) -> dict[str, Tensor]:
    """The state dict for `network`, which lies on the meta device. Every tensor must fit, and none may be left."""
    translation = _Translation(read_checkpoint(path), config)
    with naming(str(path)):
        translation.network(network)
        translation.check()
    return {name: translation.found[id(tensor)] for name, tensor in network.state_dict(keep_vars=True).items()}


class _Translation:
    """Each method takes one of our modules, and the name that the official code has for it."""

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
        # The statistics of a step before, as a new router has them.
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
            case _:
                raise HchunkError(f"the plug-in {type(layer).__name__} has the letter of one of its blocks.")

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
        """Their tensor `name` is these of ours, one below the other."""
        rows = [len(tensor) for tensor in ours]
        for tensor, part in zip(ours, self.take(name, (sum(rows), *ours[0].shape[1:])).split(rows), strict=True):
            self.put(tensor, part)

    def put(self, ours: Tensor, value: Tensor) -> None:
        """A file may hold one tensor under two names, and safetensors takes each just once."""
        value = value.contiguous()
        self.found[id(ours)] = value.clone() if value.data_ptr() in self.addresses else value
        self.addresses.add(value.data_ptr())

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self.theirs.pop(name, None)) is None:
            self.missing.append(name)  # The others are worth knowing of too.
            return torch.empty(shape, device="meta")
        if tensor.shape != shape:
            raise HchunkError(f"{name} has the shape {list(tensor.shape)}, and the config needs {list(shape)}.")
        if tensor.dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
            raise HchunkError(f"{name} holds {tensor.dtype}, and a weight is a float of 16 bits or more.")
        if tensor.layout != torch.strided or tensor.is_meta or not tensor.isfinite().all():
            raise HchunkError(f"{name} is not an ordinary tensor of finite numbers.")
        return tensor

    def check(self) -> None:
        if faults := list(self._faults()):
            raise HchunkError(f"does not fit its config. {' '.join(faults)}")

    def _faults(self) -> Iterator[str]:
        for kind, names in (("Missing", self.missing), ("Extra", list(self.theirs))):
            if names:
                more = f" and {len(names) - MAX_NAMED:,} more" * (len(names) > MAX_NAMED)
                yield f"{kind}: {', '.join(names[:MAX_NAMED])}{more}."
