"""Triton kernels for attention within packed rows, by the method of FlashAttention-2 (Dao 2023).

PyTorch's public kernels take either dropout or rows of different lengths at full speed, not both. These do, with the
dropout of `packed.dropout`: a weight is kept by the product of its query's, its key's and its head's random number.

A program owns one tile of a row's queries or keys, for one head, and walks over tiles of the others. Only tiles at a
row's end or on the causal diagonal are masked. Scores are in powers of two. No sum uses atomics, so results repeat.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from textkiln.models.packed import boost, threshold
from textkiln.stream.batching import TOKEN_MULTIPLE

Block: TypeAlias = tl.tensor  # or a pointer, or a number that is known only at the launch

# Tile sizes, not yet tuned on a GPU. OWN is a multiple of STEP.
TILES = {
    "forward": {"OWN": 128, "STEP": 64, "num_warps": 4, "num_stages": 3},
    "queries": {"OWN": 128, "STEP": 64, "num_warps": 8, "num_stages": 3},
    "keys": {"OWN": 64, "STEP": 64, "num_warps": 4, "num_stages": 3},
}


@triton.jit
def _row(offsets: Block) -> tl.tuple:
    start = tl.load(offsets + tl.program_id(2))
    return start.to(tl.int64), tl.load(offsets + tl.program_id(2) + 1) - start


@triton.jit
def _tile(base: Block, tokens: Block, STRIDE: tl.constexpr, SIZE: tl.constexpr) -> Block:
    return base + tl.program_id(1) * SIZE + tokens[:, None] * STRIDE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _load(pointers: Block, real: Block, MASKED: tl.constexpr) -> Block:
    return tl.load(pointers, real, 0) if MASKED else tl.load(pointers)


@triton.jit
def _key_range(first: Block, keys: Block, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """Where masked tiles begin and end, for a tile of queries."""
    if CAUSAL:
        edge, end = first, tl.minimum(first + OWN, keys)
    else:
        edge, end = keys // STEP * STEP, keys
    return edge, end


@triton.jit
def _forward(
    Q: Block, K: Block, V: Block, Mixed: Block, LogSums: Block,
    QOffsets: Block, KOffsets: Block, QKeys: Block, KKeys: Block, HeadKeys: Block, tokens: Block,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr,
    THRESHOLD: tl.constexpr, BOOST: tl.constexpr, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    q_start, queries = _row(QOffsets)
    k_start, keys = _row(KOffsets)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN  # under a causal mask, the longest work first
    if first >= queries:
        return
    own = first + tl.arange(0, OWN)
    mine = own < queries
    q = tl.load(_tile(Q + q_start * Q_STRIDE, own, Q_STRIDE, SIZE), mine[:, None], 0)
    q_keys = tl.load(QKeys + q_start + own, mine, 0) * tl.load(HeadKeys + tl.program_id(1))
    peak = tl.full([OWN], float("-inf"), tl.float32)
    total = tl.zeros([OWN], tl.float32)
    mixed = tl.zeros([OWN, SIZE], tl.float32)
    edge, end = _key_range(first, keys, CAUSAL, OWN, STEP)
    for masked in tl.static_range(2):
        for at in range(edge if masked else 0, end if masked else edge, STEP):
            other = at + tl.arange(0, STEP)
            real = other < keys
            k = _load(_tile(K + k_start * K_STRIDE, other, K_STRIDE, SIZE), real[:, None], masked)
            scores = tl.dot(q, tl.trans(k))
            if masked:
                scores = tl.where(other[None, :] <= own[:, None] if CAUSAL else real[None, :], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
            weights = tl.exp2(scores * SCALE - new_peak[:, None])
            shrink = tl.exp2(peak - new_peak)
            peak, total = new_peak, total * shrink + tl.sum(weights, 1)
            if BOOST != 1:
                k_keys = _load(KKeys + k_start + other, real, masked)
                weights = tl.where(q_keys[:, None] * k_keys[None, :] >= THRESHOLD, weights, 0)
            v = _load(_tile(V + k_start * K_STRIDE, other, K_STRIDE, SIZE), real[:, None], masked)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None])
    mixed *= tl.where(total > 0, BOOST / total, 0)[:, None]  # spare tokens may have no keys
    tl.store(_tile(Mixed + q_start * WIDTH, own, WIDTH, SIZE), mixed.to(q.dtype), mine[:, None])
    tl.store(LogSums + tl.program_id(1) * tokens + q_start + own, peak + tl.log2(total), mine)


@triton.jit
def _backward_queries(
    Q: Block, K: Block, V: Block, DQ: Block, Mixed: Block, DMixed: Block, LogSums: Block, Means: Block,
    QOffsets: Block, KOffsets: Block, QKeys: Block, KKeys: Block, HeadKeys: Block, tokens: Block,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr,
    THRESHOLD: tl.constexpr, BOOST: tl.constexpr, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    UNBOOST: tl.constexpr, D_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores each query's mean gradient of its weights, which the keys' kernel reads."""
    q_start, queries = _row(QOffsets)
    k_start, keys = _row(KOffsets)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN
    if first >= queries:
        return
    own = first + tl.arange(0, OWN)
    mine = own < queries
    q = tl.load(_tile(Q + q_start * Q_STRIDE, own, Q_STRIDE, SIZE), mine[:, None], 0)
    d_mixed = tl.load(_tile(DMixed + q_start * WIDTH, own, WIDTH, SIZE), mine[:, None], 0)
    mixed = tl.load(_tile(Mixed + q_start * WIDTH, own, WIDTH, SIZE), mine[:, None], 0)
    mean = tl.sum(mixed.to(tl.float32) * d_mixed.to(tl.float32), 1) * UNBOOST
    tl.store(Means + tl.program_id(1) * tokens + q_start + own, mean, mine)
    log_sum = tl.load(LogSums + tl.program_id(1) * tokens + q_start + own, mine, 0)
    q_keys = tl.load(QKeys + q_start + own, mine, 0) * tl.load(HeadKeys + tl.program_id(1))
    d_q = tl.zeros([OWN, SIZE], tl.float32)
    edge, end = _key_range(first, keys, CAUSAL, OWN, STEP)
    for masked in tl.static_range(2):
        for at in range(edge if masked else 0, end if masked else edge, STEP):
            other = at + tl.arange(0, STEP)
            real = other < keys
            k = _load(_tile(K + k_start * K_STRIDE, other, K_STRIDE, SIZE), real[:, None], masked)
            v = _load(_tile(V + k_start * K_STRIDE, other, K_STRIDE, SIZE), real[:, None], masked)
            weights = tl.exp2(tl.dot(q, tl.trans(k)) * SCALE - log_sum[:, None])
            if masked:
                weights = tl.where(other[None, :] <= own[:, None] if CAUSAL else real[None, :], weights, 0)
            d_weights = tl.dot(d_mixed, tl.trans(v))
            if BOOST != 1:
                k_keys = _load(KKeys + k_start + other, real, masked)
                d_weights = tl.where(q_keys[:, None] * k_keys[None, :] >= THRESHOLD, d_weights, 0)
            d_q = tl.dot((weights * (d_weights - mean[:, None])).to(k.dtype), k, d_q)
    tl.store(_tile(DQ + q_start * Q_STRIDE, own, Q_STRIDE, SIZE), (d_q * D_SCALE).to(q.dtype), mine[:, None])


@triton.jit
def _backward_keys(
    Q: Block, K: Block, V: Block, DK: Block, DV: Block, DMixed: Block, LogSums: Block, Means: Block,
    QOffsets: Block, KOffsets: Block, QKeys: Block, KKeys: Block, HeadKeys: Block, tokens: Block,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr,
    THRESHOLD: tl.constexpr, BOOST: tl.constexpr, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    D_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are transposed here: keys by queries. Queries past the row's end load as zeros, and so add nothing."""
    q_start, queries = _row(QOffsets)
    k_start, keys = _row(KOffsets)
    first = tl.program_id(0) * OWN
    if first >= keys:
        return
    own = first + tl.arange(0, OWN)
    mine = own < keys
    k = tl.load(_tile(K + k_start * K_STRIDE, own, K_STRIDE, SIZE), mine[:, None], 0)
    v = tl.load(_tile(V + k_start * K_STRIDE, own, K_STRIDE, SIZE), mine[:, None], 0)
    k_keys = tl.load(KKeys + k_start + own, mine, 0) * tl.load(HeadKeys + tl.program_id(1))
    d_k = tl.zeros([OWN, SIZE], tl.float32)
    d_v = tl.zeros([OWN, SIZE], tl.float32)
    for at in range(first if CAUSAL else 0, queries, STEP):
        other = at + tl.arange(0, STEP)
        real = other < queries
        q = tl.load(_tile(Q + q_start * Q_STRIDE, other, Q_STRIDE, SIZE), real[:, None], 0)
        d_mixed = tl.load(_tile(DMixed + q_start * WIDTH, other, WIDTH, SIZE), real[:, None], 0)
        log_sum = tl.load(LogSums + tl.program_id(1) * tokens + q_start + other, real, 0)
        mean = tl.load(Means + tl.program_id(1) * tokens + q_start + other, real, 0)
        weights = tl.exp2(tl.dot(k, tl.trans(q)) * SCALE - log_sum[None, :])
        if CAUSAL:
            weights = tl.where(own[:, None] <= other[None, :], weights, 0)
        d_weights = tl.dot(v, tl.trans(d_mixed))
        kept = weights
        if BOOST != 1:
            q_keys = tl.load(QKeys + q_start + other, real, 0)
            kept = tl.where(k_keys[:, None] * q_keys[None, :] >= THRESHOLD, weights, 0)
        d_v = tl.dot(kept.to(q.dtype), d_mixed, d_v)
        d_k = tl.dot((kept * d_weights - weights * mean[None, :]).to(q.dtype), q, d_k)
    tl.store(_tile(DK + k_start * K_STRIDE, own, K_STRIDE, SIZE), (d_k * D_SCALE).to(k.dtype), mine[:, None])
    tl.store(_tile(DV + k_start * K_STRIDE, own, K_STRIDE, SIZE), (d_v * BOOST).to(k.dtype), mine[:, None])


def _launch(
    kernel: Any,
    name: str,
    tensors: Sequence[Tensor],
    layout: Sequence[Tensor],
    length: int,
    rate: float,
    causal: bool,
    **more: float,
) -> None:
    """`tensors` begin with queries and keys. `length` bounds the rows that the kernel's programs own."""
    query, key = tensors[:2]
    tokens, heads, size = query.shape
    grid = (triton.cdiv(max(length, TOKEN_MULTIPLE), TILES[name]["OWN"]), heads, len(layout[0]) - 1)
    sizes = (query.stride(0), key.stride(0), heads * size, size, math.log2(math.e) / math.sqrt(size))
    kernel[grid](*tensors, *layout, tokens, *sizes, threshold(rate), boost(rate), causal, **more, **TILES[name])


def forward(
    parts: Sequence[Tensor],
    mixed: Tensor,
    log_sums: Tensor,
    layout: Sequence[Tensor],
    length: int,
    rate: float,
    causal: bool,
) -> None:
    _launch(_forward, "forward", [*parts, mixed, log_sums], layout, length, rate, causal)


def backward(
    parts: Sequence[Tensor],
    gradients: Sequence[Tensor],
    results: Sequence[Tensor],
    layout: Sequence[Tensor],
    length: int,
    read_length: int,
    rate: float,
    causal: bool,
) -> None:
    mixed, d_mixed, log_sums = results
    shared = [d_mixed, log_sums, torch.empty_like(log_sums)]
    scale = boost(rate) / math.sqrt(mixed.shape[-1])  # dropout's boost is left out of the loops
    tensors = [*parts, gradients[0], mixed, *shared]
    _launch(_backward_queries, "queries", tensors, layout, length, rate, causal, UNBOOST=1 - rate, D_SCALE=scale)
    _launch(_backward_keys, "keys", [*parts, *gradients[1:], *shared], layout, read_length, rate, causal, D_SCALE=scale)
