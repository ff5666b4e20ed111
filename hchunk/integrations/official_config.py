"""Read the config of an official H-Net (github.com/goombalab/hnet), and translate it into an hchunk arm."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hchunk.config import ArmConfig, Section
from hchunk.config.arm import BY_LEVEL, Blocks
from hchunk.config.base import Count, Size, Whole, one_or_more, validate
from hchunk.config.layout import Layout
from hchunk.errors import HchunkError
from hchunk.kernels.convolution import TAPS
from hchunk.support.files import read_plain_json

CONTEXT = 8192  # bytes, as in the paper's training
MAX_WINDOW = 8 * CONTEXT  # An attention window wider than this counts as full attention.
MLP_MULTIPLE = 128
MAMBA_HEAD_WIDTH = 64
# The paper's targets, which a checkpoint does not record. Only further training reads them.
ONE_STAGE_RATE, RATE_OF_EACH_STAGE = 6, 3

ByLevel = int | list[int]
Natural = Annotated[Whole, Field(ge=0)]


class MambaConfig(Section):
    d_conv: Annotated[ByLevel, one_or_more(Annotated[Count, Field(le=TAPS)])] = 4
    expand: Annotated[ByLevel, one_or_more(Count)] = 2
    d_state: Annotated[ByLevel, one_or_more(Size)] = 128
    chunk_size: Any = Field(default=None, exclude=True)  # tunes the official kernel, and changes no result


class AttentionConfig(Section):
    num_heads: Annotated[ByLevel, one_or_more(Natural)]
    rotary_emb_dim: Annotated[ByLevel, one_or_more(Natural)]
    window_size: Annotated[ByLevel, one_or_more(Annotated[Whole, Field(ge=-1)])]


class OfficialConfig(Section):
    """The official config file. An unknown key is refused, since it comes from a fork whose model may differ."""

    arch_layout: Blocks
    d_model: list[Size]
    d_intermediate: list[Natural]
    vocab_size: Literal[256] = 256
    ssm_cfg: MambaConfig = MambaConfig()
    attn_cfg: AttentionConfig
    tie_embeddings: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        layout = self.arch_layout
        if unknown := re.search("[^mMtT0-9]", "".join(layout.stacks)):
            raise ValueError(f'arch_layout has "{unknown[0]}", and the official blocks are m, M, t and T')
        by_level = {"d_model": self.d_model, "d_intermediate": self.d_intermediate}
        for key, values in (by_level | self.attn_cfg.model_dump() | self.ssm_cfg.model_dump()).items():
            if isinstance(values, list) and len(values) <= layout.stages:
                raise ValueError(f"{key} needs an entry for each of the {layout.stages + 1} levels of {layout}")
        return self

    def taps(self, level: int) -> int:
        return _at(self.ssm_cfg.d_conv, level)

    def _window(self, level: int) -> int:
        """The positions that attention sees, or 0 for all. The official count leaves out the position itself."""
        window = _at(self.attn_cfg.window_size, level) + 1
        return window if window <= MAX_WINDOW else 0

    def arm(self, name: str) -> ArmConfig:
        """Return the same model as an hchunk arm. `name` is what errors call this config."""
        layout, stages = self.arch_layout, self.arch_layout.stages
        levels = [self._level(level, name) for level in range(stages + 1)]
        # hchunk writes attention over a window as W or w.
        stacks = (
            stack.translate(str.maketrans("Tt", "Ww")) if self._window(level) else stack
            for stack, level in zip(layout.stacks, layout.levels, strict=True)
        )
        keys: dict[str, Any] = {key: [level[key] for level in levels] for key in levels[0]}
        keys |= {key: keys[key][0] for key in BY_LEVEL if len(set(keys[key])) == 1}
        keys |= {"layout": Layout(tuple(stacks)).nested(), "recipe": "paper"}
        if stages:
            keys["chunker"] = {"bytes_per_chunk": ONE_STAGE_RATE if stages == 1 else RATE_OF_EACH_STAGE**stages}
        return validate(ArmConfig, keys, f"{name}, in hchunk's keys")

    def _level(self, level: int, name: str) -> dict[str, Any]:
        """Return one level's sizes under hchunk's keys.

        An official config may hold any values for attention at a level that has none, so valid ones replace them.
        """
        letters, width = self.arch_layout.letters(level), self.d_model[level]
        heads, turned = _at(self.attn_cfg.num_heads, level), _at(self.attn_cfg.rotary_emb_dim, level)
        expansion = _at(self.ssm_cfg.expand, level)
        if "t" not in letters.lower():
            heads, turned = max(1, width // 8), 4
        elif not heads or turned % 2 or turned * heads > width:
            raise HchunkError(
                f"{name}: attn_cfg: at width {width}, {heads} heads cannot each have a rotary_emb_dim of {turned}."
            )
        if "m" in letters.lower() and expansion * width % MAMBA_HEAD_WIDTH:
            raise HchunkError(f"{name}: d_model: {width} x {expansion} does not divide into Mamba-2's heads of 64.")
        if not (letters.islower() or self.d_intermediate[level]):
            raise HchunkError(f"{name}: d_intermediate: is 0 at level {level}, whose capital letters have an MLP.")
        return {
            "width": width,
            "heads": heads,
            "mlp_width": max(1, -(-self.d_intermediate[level] // MLP_MULTIPLE)) * MLP_MULTIPLE,
            "attention_window": self._window(level) or CONTEXT,
            "rotary_share": turned * heads / width,
            "state_size": _at(self.ssm_cfg.d_state, level),
            "expansion": expansion,
        }


def _at(values: ByLevel, level: int) -> int:
    return values[level] if isinstance(values, list) else values


def read_official_config(path: Path) -> OfficialConfig:
    if "arch_layout" not in (content := read_plain_json(path)):
        raise HchunkError(f'{path}: has no "arch_layout", so it is not the config of an official H-Net.')
    return validate(OfficialConfig, content, str(path))


def _published(depth: int, widths: list[int]) -> OfficialConfig:
    """Return the config of a published model. The six differ only in their widths and the main network's depth."""
    main, mlp_widths = [f"T{depth}"], {1024: 2816, 1536: 4096, 2048: 5504}
    keys = {
        "arch_layout": ["m4", main if len(widths) == 2 else ["T1m4", main, "m4T1"], "m4"],
        "d_model": widths,
        "d_intermediate": [0, *map(mlp_widths.get, widths[1:])],
        "attn_cfg": {
            "num_heads": 16,
            "rotary_emb_dim": [width // 32 for width in widths],
            "window_size": [1023] * (len(widths) - 1) + [-1],
        },
    }
    return OfficialConfig.model_validate(keys)


# Cartesia's repositories on the Hub hold weights alone. These are the sizes in the official code's configs/NAME.json.
PUBLISHED = {
    "hnet_1stage_L": _published(22, [1024, 1536]),
    "hnet_1stage_XL": _published(24, [1024, 2048]),
    "hnet_2stage_L": _published(26, [1024, 1024, 1536]),
    "hnet_2stage_XL": _published(27, [1024, 1536, 2048]),
    "hnet_2stage_XL_chinese": _published(30, [1024, 1536, 2048]),
    "hnet_2stage_XL_code": _published(28, [1024, 1536, 2048]),
}
