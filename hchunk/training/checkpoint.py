"""One safetensors file that holds all it takes to carry on with an unfinished arm."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from hchunk.errors import HchunkError
from hchunk.files import replacing, versioned

CHECKPOINT = "checkpoint.safetensors"


@dataclass
class Progress:
    flops_per_byte: float  # of the last step; the plan's before the first
    steps: int = 0
    windows: int = 0
    bytes: int = 0
    flops: int = 0
    seconds: float = 0

    def add(self, windows: int, size: int, flops: int, seconds: float) -> None:
        self.flops_per_byte = flops / size
        self.steps += 1
        self.windows += windows
        self.bytes += size
        self.flops += flops
        self.seconds += seconds


def save_checkpoint(path: Path, network: nn.Module, optimizers: list[Optimizer], progress: Progress) -> None:
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for number, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer{number}/{index}/{name}": tensor for name, tensor in state.items()}
    with replacing(path) as scratch:
        save_file(tensors, scratch, {"hchunk": json.dumps(versioned({"progress": asdict(progress)}))})


def load_checkpoint(path: Path, network: nn.Module, optimizers: list[Optimizer]) -> Progress:
    try:
        with safe_open(path, "pt") as file:
            progress = Progress(**json.loads(file.metadata()["hchunk"])["progress"])
        tensors = load_file(path)
        network.load_state_dict(_under("network/", tensors))
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise HchunkError(f"{path}: is damaged ({error}). Delete it to train this arm from the start.") from error
    for number, optimizer in enumerate(optimizers):
        saved = optimizer.state_dict()
        indices = (index for group in saved["param_groups"] for index in group["params"])
        state = {index: _under(f"optimizer{number}/{index}/", tensors) for index in indices}
        optimizer.load_state_dict(saved | {"state": state})
    return progress


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor.clone() for name, tensor in tensors.items() if name.startswith(prefix)}
