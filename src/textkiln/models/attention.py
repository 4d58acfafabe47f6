"""Attention within packed rows: by our kernel where it runs, and else by padding the rows for PyTorch's.

Shapes: B rows, L padded length, N packed tokens, H heads, E head size.
"""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from textkiln.models.packed import Packed, draw_keys
from textkiln.stream.batching import Shape

log = logging.getLogger(__name__)

# Larger heads need more shared memory than some cards have.
_KERNEL_HEAD_SIZES = (16, 32, 64)
_PROVEN: set[tuple[torch.dtype, int]] = set()


def project(states: Tensor, heads: int, *layers: nn.Linear) -> Tensor:
    """[N, layers, H, E], in one matrix product."""
    weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
    return functional.linear(states, weight, bias).unflatten(1, (len(layers), heads, -1))


def attend(
    own: Tensor,
    rows: Packed,
    rate: float,
    head_keys: Tensor,
    causal: bool = False,
    memory: Tensor | None = None,
    memory_rows: Packed | None = None,
) -> Tensor:
    """`own` is queries, keys and values from `project`; or only queries, and `memory` the rest. Gives [N, H * E]."""
    read = memory_rows or rows
    # Scoring is not compiled, and should not wait for kernels of its own.
    if torch.compiler.is_compiling() and (own.dtype, own.shape[-1]) in _PROVEN:
        return by_kernel(own, rows, rate, head_keys, causal, memory, read)
    padded, real = _pad(own, rows)
    parts = padded.unbind(2)
    if memory is not None:
        padded, real = _pad(memory, read)
        parts += padded.unbind(2)
    query, key, value = (part.transpose(1, 2) for part in parts)
    # Padding comes last, where causal attention does not look.
    mask = None if causal else real[:, None, None, :]
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, rate, is_causal=causal)
    return rows.take(mixed.transpose(1, 2)).flatten(1)


def by_kernel(
    own: Tensor, rows: Packed, rate: float, head_keys: Tensor, causal: bool, memory: Tensor | None, read: Packed | None
) -> Tensor:
    read = read or rows
    layout = [rows.offsets, read.offsets, rows.keys[0], read.keys[1], head_keys]
    return fused(own, memory, layout, rows.length, read.length, rate, causal)[0].flatten(1)


def enable_kernel(head_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """For compiled layers, if on this card and with this Triton it gives PyTorch's result and gradient."""
    if dtype.itemsize != 2 or head_size not in _KERNEL_HEAD_SIZES:
        return False
    real = np.arange(200) < np.array([[200], [7], [129]])
    kept, offsets = (torch.from_numpy(part).to(device) for part in Shape(0, 200, 16).pack(real))
    rows = Packed.of(kept, offsets, 200)
    own = torch.randn(len(rows.kept), 3, 2, head_size, device=device).to(dtype).requires_grad_()
    arguments, direction = (rows, 0.0, draw_keys(device, 2), True, None, None), own[: real.sum(), 0].detach().flatten(1)
    try:
        outputs = [mixed[: real.sum()] for mixed in (by_kernel(own, *arguments), attend(own.float(), *arguments))]
        ours, exact = (
            torch.cat([out.flatten(), torch.autograd.grad(out, own, direction.to(out))[0].flatten()]) for out in outputs
        )
        problem = None if (ours - exact).norm() < 0.02 * exact.norm() else "its result differs from PyTorch's"
    except Exception as error:  # of Triton's many kinds
        problem = str(error).strip().rpartition("\n")[2]
    if problem:
        log.warning("Attention pads its rows, which is slower, as the kernel's trial failed: %s", problem)
    else:
        _PROVEN.add((dtype, head_size))
    return not problem


def _pad(states: Tensor, rows: Packed) -> tuple[Tensor, Tensor]:
    """[B, L, ...], and which of its places are real."""
    places = rows.offsets[:-2, None] + torch.arange(rows.length, device=states.device)
    real = places < rows.offsets[1:-1, None]
    return states.index_select(0, (places * real).flatten()).unflatten(0, real.shape), real


@torch.library.custom_op("textkiln::attention", mutates_args=())
def fused(
    own: Tensor, memory: Tensor | None, layout: list[Tensor], length: int, read_length: int, rate: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """Gives [N, H, E], and each query's log-sum of weights, [H, N]."""
    from textkiln.models import attention_kernels

    mixed, log_sums = _outputs(own)
    attention_kernels.forward(_parts(own, memory), mixed, log_sums, layout, length, rate, causal)
    return mixed, log_sums


@torch.library.custom_op("textkiln::attention_backward", mutates_args=())
def _fused_backward(
    own: Tensor,
    memory: Tensor | None,
    results: list[Tensor],
    layout: list[Tensor],
    length: int,
    read_length: int,
    rate: float,
    causal: bool,
) -> list[Tensor]:
    from textkiln.models import attention_kernels

    gradients = _gradients(own, memory)
    parts, dense = _parts(own, memory), [result.contiguous() for result in results]
    attention_kernels.backward(parts, _parts(*gradients), dense, layout, length, read_length, rate, causal)
    return gradients


def _parts(own: Tensor, memory: Tensor | None = None) -> tuple[Tensor, ...]:
    return own.contiguous().unbind(1) + (() if memory is None else memory.contiguous().unbind(1))


@fused.register_fake
def _fake_outputs(own: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _outputs(own)


@_fused_backward.register_fake
def _fake_gradients(own: Tensor, memory: Tensor | None, *_: Any) -> list[Tensor]:
    return _gradients(own, memory)


def _outputs(own: Tensor) -> tuple[Tensor, Tensor]:
    tokens, _, heads, size = own.shape
    return own.new_empty(tokens, heads, size), own.new_empty(heads, tokens, dtype=torch.float32)


def _gradients(own: Tensor, memory: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (own, memory) if tensor is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    own, memory, layout, *ctx.settings = inputs
    ctx.save_for_backward(own, memory, *output, *layout)


def _backward(ctx: Any, d_mixed: Tensor, _: Tensor) -> tuple[Any, ...]:
    own, memory, mixed, log_sums, *layout = ctx.saved_tensors
    d_own, *d_memory = _fused_backward(own, memory, [mixed, d_mixed, log_sums], layout, *ctx.settings)
    return d_own, d_memory[0] if d_memory else None, [None] * len(layout), *[None] * len(ctx.settings)


fused.register_autograd(_backward, setup_context=_remember)
