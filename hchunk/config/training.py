"""The `training` section, of a run or of one arm."""

from typing import Annotated

from pydantic import Field

from hchunk.config.base import Count, Positive, Section, Share, Weight


class TrainingConfig(Section):
    batch_size: Count = 16
    micro_batch: Count | None = None
    activation_checkpointing: bool = False
    muon_lr: Positive = 0.02
    adamw_lr: Positive = 0.006
    embedding_multiplier: Weight = 20
    embedding_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.95
    router_multiplier: Weight = 0.2
    weight_decay: Weight = 0
    warmup: Share = 0.035
    decay: Share = 0.6
    clip: Positive = 1
