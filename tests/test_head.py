import pytest
import torch
from torch.nn import functional

from textkiln.models.head import Head


def compare_with_plain(head, with_bias=True, device="cpu"):
    torch.manual_seed(0)
    hidden, matrix = torch.randn(700, 8, device=device), torch.randn(4099, 8, device=device)  # three chunks on a CPU
    bias = torch.randn(4099, device=device) if with_bias else None
    leaves = [tensor.requires_grad_() for tensor in (hidden, matrix, bias) if tensor is not None]
    logits = functional.linear(hidden, matrix, bias)
    targets = torch.where(
        torch.arange(700, device=device) < 50, logits.argmax(1), torch.randint(4099, (700,), device=device)
    )
    weights = torch.rand(700, device=device)
    plain = functional.cross_entropy(logits, targets, label_smoothing=head.smoothing, reduction="none") @ weights

    scores = head(hidden, matrix, bias, targets, weights)
    torch.testing.assert_close(scores.loss, plain)
    torch.testing.assert_close(scores.nll, functional.cross_entropy(logits, targets, reduction="sum"))
    ours, theirs = (torch.autograd.grad(loss / 700, leaves) for loss in (scores.loss, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-7, rtol=1e-4)
    with torch.no_grad():
        assert head(hidden, matrix, bias, targets).correct == (logits.argmax(1) == targets).sum()


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize("alignment", [1, 128])
def test_the_fused_head_equals_a_linear_layer_and_cross_entropy(smoothing, with_bias, alignment):
    head = Head(smoothing)
    head.alignment = alignment
    compare_with_plain(head, with_bias)
