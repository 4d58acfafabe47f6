"""The settings that decide how fast a run trains, and not what it learns."""

from typing import Literal

from textkiln.config.base import Count, Settings, Whole


class Performance(Settings):
    """How an update is computed. Only speed, memory, rounding and dropout draws depend on these."""

    micro_batch_size: Count | None = None
    """Full-length examples per forward pass on one rank; more if they are shorter. By default, estimated."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | None = None
    """By default on a GPU only."""
    shard_weights: bool = False
    activation_checkpointing: bool = False
    loader_workers: Whole | None = None
    """Per rank. By default two on a GPU and one on a CPU."""
    device: Literal["auto", "cpu"] = "auto"
