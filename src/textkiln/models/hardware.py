"""The choices that depend on the device: precision, and the size of a micro-batch."""

import logging
from typing import Any

import torch

from textkiln.config.performance import Performance
from textkiln.config.run import OVERFLOW_IN_FP16
from textkiln.models.loading import layers_of
from textkiln.stream.batching import Shape

log = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MULTIPLES = {"cpu": 1, "cuda": 16}
_PASS_COSTS = {"cpu": 256, "cuda": 2048}
_CPU_TOKENS = 2048
_MOST_GPU_TOKENS = 2**16
# Bytes of 16-bit activations per token, layer and unit of width. BART-base takes 57.
_ACTIVATION_BYTES = 64
# Bytes per parameter: master weight, gradient and two moments in fp32, and a 16-bit copy.
_STATE_BYTES = 18
# Bytes per logit where the head is not fused: it, its log-probability and their gradients.
_LOGIT_BYTES = 16


def compute_dtype(performance: Performance, device: torch.device, model_type: str = "") -> torch.dtype:
    if performance.precision != "auto":
        return _DTYPES[performance.precision]
    if device.type == "cpu":
        # Without native instructions, bf16 is many times slower than fp32.
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    if model_type in OVERFLOW_IN_FP16:
        log.info("This GPU has no bf16, and %s models overflow in fp16, so fp32 is used.", model_type)
        return torch.float32
    log.info("This GPU has no bf16, so fp16 with loss scaling is used.")
    return torch.float16


def micro_batch_shape(
    performance: Performance,
    model: Any,
    max_length: int,
    device: torch.device,
    dtype: torch.dtype,
    holds_logits: bool,
    packs: bool,
    ranks: int = 1,
) -> Shape:
    if performance.micro_batch_size:
        tokens = performance.micro_batch_size * max_length
    elif device.type == "cpu":
        tokens = _CPU_TOKENS
    else:
        # Two thirds of what is left, less the head's chunks: the rest is for the estimate's error and fragmentation.
        left = torch.cuda.get_device_properties(device).total_memory - state_bytes(performance, model, ranks)
        fitting = (left - 3 * 2**30) * 2 / 3 / bytes_per_token(performance, model, dtype, holds_logits)
        tokens = int(min(_MOST_GPU_TOKENS, max(max_length, fitting)))
    return Shape(tokens, max_length, _MULTIPLES[device.type], None if packs else _PASS_COSTS[device.type])


def state_bytes(performance: Performance, model: Any, ranks: int) -> float:
    parameters: int = sum(parameter.numel() for parameter in model.parameters())
    return _STATE_BYTES * parameters / (ranks if performance.shard_weights else 1)


def bytes_per_token(performance: Performance, model: Any, dtype: torch.dtype, holds_logits: bool = False) -> float:
    # ALBERT, for one, has narrow embeddings and runs one layer many times.
    embeddings, config = model.get_input_embeddings(), model.config
    width = max(embeddings.embedding_dim, getattr(config, "hidden_size", 0))
    layers = max(len(layers_of(model)), getattr(config, "num_hidden_layers", 0))
    live_layers = 2 + layers / 16 if performance.activation_checkpointing else layers
    logits = _LOGIT_BYTES * embeddings.num_embeddings * holds_logits
    return float(_ACTIVATION_BYTES * dtype.itemsize / 2 * live_layers * width + logits)
