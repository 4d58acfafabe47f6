"""Getting at what goes into a Transformers model's output layer, so that the fused head can take its place."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

log = logging.getLogger(__name__)


@contextmanager
def without_output_layer(model: Any) -> Iterator[Any]:
    """Within this block, the model's "logits" are the states that its output layer, which is yielded, would read."""
    layer = model.get_output_embeddings()
    layer.forward = lambda hidden: hidden
    try:
        yield layer
    finally:
        del layer.forward


@torch.no_grad()
def ends_in_linear_layer(model: Any) -> bool:
    """Whether nothing follows the output layer. Some models add a bias of their own, scale or cap their logits."""
    ids = torch.arange(5, 9, device=model.device)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    was_training = model.training
    try:
        expected = model.eval()(**inputs)[0]
        with without_output_layer(model) as layer:
            hidden = model(**inputs)[0]
        plain = type(layer) is torch.nn.Linear and torch.equal(layer(hidden), expected)
    except (RuntimeError, AttributeError):  # the states did not fit what followed
        plain = False
    model.train(was_training)
    if not plain:
        log.info("The output layer of %s is not a plain one, so it is not fused with the loss.", type(model).__name__)
    return plain
