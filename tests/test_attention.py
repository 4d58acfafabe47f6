"""Attention and dropout on packed rows, against the formulas written out."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, unavailable

from textkiln.models import attention
from textkiln.models.packed import Packed, draw_keys, dropout, threshold
from textkiln.stream.batching import Shape

HEADS = 3
CASES = {
    "self": ([1, 63, 64, 65, 300, 128], None, False),
    "causal": ([1, 63, 64, 65, 300, 128], None, True),
    "cross": ([5, 200, 129], [190, 2, 64], False),  # spare queries, but no spare keys
    "cross-to-spare": ([100, 28], [3, 70], False),
}


def rows_of(lengths, device="cpu"):
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return Packed.of(*(torch.from_numpy(part).to(device) for part in Shape(1, 1, 16).pack(real)), max(lengths))


def written_out(own, memory, rows, read, head_keys, rate, causal):
    query, key, value = own.double().unbind(1) + (() if memory is None else memory.double().unbind(1))
    mixed = []
    for row in range(len(rows.offsets) - 2):
        mine, theirs = (slice(*part.offsets[row : row + 2].tolist()) for part in (rows, read))
        scores = torch.einsum("qhe,khe->hqk", query[mine], key[theirs]) / query.shape[-1] ** 0.5
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        keep = head_keys[:, None, None] * rows.keys[0, mine, None] * read.keys[1, theirs] >= threshold(rate)
        mixed.append(torch.einsum("hqk,khe->qhe", scores.softmax(-1) * keep / (1 - rate), value[theirs]))
    return torch.cat(mixed).flatten(1)


def compare(attend, case, rate, size, dtype, device, tolerance):
    torch.manual_seed(0)
    lengths, read_lengths, causal = CASES[case]
    rows = rows_of(lengths, device)
    read = rows_of(read_lengths, device) if read_lengths else None
    shapes = [(rows, 1), (read, 2)] if read else [(rows, 3)]
    leaves = [torch.randn(len(r.kept), n, HEADS, size, device=device).to(dtype).requires_grad_() for r, n in shapes]
    own, memory, head_keys = leaves[0], leaves[1] if read else None, draw_keys(device, HEADS)

    ours = attend(own, rows, rate, head_keys, causal, memory, read)
    exact = written_out(own, memory, rows, read or rows, head_keys, rate, causal)
    assert ours.isfinite().all()
    direction = torch.randn_like(exact)
    results = [(out, *torch.autograd.grad((out * direction).sum(), leaves)) for out in (ours[: len(exact)], exact)]
    for mine, theirs in zip(*results, strict=True):
        assert (mine.double() - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("case", CASES)
def test_attention_by_padding_equals_the_formula(case):
    compare(attention.attend, case, 0.0, 8, torch.float32, "cpu", 1e-5)


def in_the_interpreter():
    for case in CASES:
        compare(attention.by_kernel, case, 0.3, 16, torch.float32, "cpu", 1e-4)
    assert attention.enable_kernel(16, torch.float16, torch.device("cpu"))
    compare(
        torch.compile(attention.attend, backend="aot_eager", fullgraph=True),
        "cross",
        0.1,
        16,
        torch.float16,
        "cpu",
        2e-3,
    )


@pytest.mark.slow
def test_the_attention_kernel_equals_the_formula_in_tritons_interpreter():
    if not (triton := ROOT / ".venv/triton").exists():
        unavailable("Triton, from `make triton`")
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{triton}:{ROOT / 'tests'}"}
    program = "import test_attention; test_attention.in_the_interpreter()"
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_a_kernel_that_fails_its_trial_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(attention, "by_kernel", lambda own, *rest: attention.attend(own, *rest) * 1.1)
    assert not attention.enable_kernel(16, torch.float16, torch.device("cpu"))
    assert "differs from PyTorch's" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("rate", "size", "dtype"), [(0.0, 16, torch.float16), (0.1, 64, torch.bfloat16), (0.5, 32, torch.float16)]
)
def test_the_attention_kernel_equals_the_formula_under_the_same_dropout(case, rate, size, dtype):
    torch.compiler.reset()
    assert attention.enable_kernel(size, dtype, torch.device("cuda"))
    tolerance = 1e-2 if dtype == torch.bfloat16 else 2e-3
    compare(torch.compile(attention.attend, fullgraph=True), case, rate, size, dtype, "cuda", tolerance)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_hashed_dropout_is_unbiased_and_uncorrelated(rate):
    torch.manual_seed(0)
    rows, size = rows_of([2048]), 2048
    first, second = (dropout(torch.ones(size, size), rate, rows, keys) for keys in draw_keys("cpu", 2, size))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    standard = [(draw - 1) / (rate / (1 - rate)) ** 0.5 for draw in (first, second)]
    assert abs(standard[0].mean()) < 4 / size and abs((standard[0] * standard[1]).mean()) < 4 / size
    for side in (standard[0], standard[0].T):
        # As for independent draws, sums along a side and products of two lines are normal with this spread.
        assert side.sum(0).std() / size**0.5 == pytest.approx(1, abs=0.05)
        products = (side @ side.T)[~torch.eye(size, dtype=torch.bool)] / size**0.5
        assert products.std() == pytest.approx(1, abs=0.02) and (products.abs() > 5).float().mean() < 1e-5
