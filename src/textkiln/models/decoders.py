"""Running the blocks of GPT-2 and T5 without the checks around them, which make the host wait for the GPU.

Neither decoder needs a padding mask: padding comes last, where causal attention does not look.
"""

from typing import Any

from torch import Tensor


def is_gpt2(model: Any) -> bool:
    return model.config.model_type == "gpt2" and model.config._attn_implementation == "sdpa"


def is_t5(model: Any) -> bool:
    return model.config.model_type in ("t5", "mt5") and model.config._attn_implementation == "sdpa"


def run_gpt2(model: Any, ids: Tensor) -> Tensor:
    """The states that the output layer reads."""
    stack = model.transformer
    hidden = stack.drop(stack.wte(ids) + stack.wpe.weight[: ids.shape[1]])
    for block in stack.h:
        hidden = block(hidden)
    return stack.ln_f(hidden)


def run_t5(model: Any, source: Tensor, real: Tensor, inputs: Tensor) -> Tensor:
    """The states that the output layer reads."""
    config, mask = model.config, real[:, None, None, :]
    memory = _run_t5_stack(model.encoder, source, mask)
    hidden = _run_t5_stack(model.decoder, inputs, None, memory, mask)
    return hidden * config.d_model**-0.5 if config.model_type == "t5" and config.scale_decoder_outputs else hidden


def _run_t5_stack(stack: Any, ids: Tensor, mask: Tensor | None, *memory: Tensor) -> Tensor:
    # In the order that Transformers leaves it, PyTorch's fused attention would refuse the bias.
    bias = stack.block[0].layer[0].SelfAttention.compute_bias(ids.shape[1], ids.shape[1]).contiguous()
    hidden = stack.dropout(stack.embed_tokens(ids))
    for block in stack.block:
        hidden = block(hidden, mask, bias, *memory)[0]
    return stack.dropout(stack.final_layer_norm(hidden))
