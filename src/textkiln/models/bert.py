"""Building Megatron's pre-LN BERT, and giving Transformers' class for it the fused attention that it lacks."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from textkiln.config.run import Model
from textkiln.tokenization.vocabulary import Vocabulary


def build(sizes: Model, vocabulary: Vocabulary, max_length: int) -> Any:
    config = transformers.MegatronBertConfig(
        vocab_size=vocabulary.size,
        max_position_embeddings=max(sizes.positions, max_length),
        hidden_size=sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        intermediate_size=sizes.feed_forward or 4 * sizes.width,
        hidden_act="gelu_pytorch_tanh",
        hidden_dropout_prob=sizes.dropout or 0.0,
        attention_probs_dropout_prob=sizes.dropout or 0.0,
        layer_norm_eps=1e-5,
        pad_token_id=vocabulary.pad,
        use_cache=False,
    )
    model = transformers.MegatronBertForPreTraining(config)
    # What writes into the residual stream starts smaller, so that the stream's size does not grow with depth.
    for layer in model.bert.encoder.layer:
        for projection in (layer.attention.output.dense, layer.output.dense):
            torch.nn.init.normal_(projection.weight, std=config.initializer_range / math.sqrt(2 * sizes.layers))
    return model


class _FusedAttention(torch.nn.Module):
    """Takes over the projections of a MegatronBertSelfAttention, under the same names."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.query, self.key, self.value = plain.query, plain.key, plain.value
        self.heads, self.dropout = plain.num_attention_heads, plain.dropout.p
        self.train(plain.training)

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
        projections = (self.query, self.key, self.value)
        query, key, value = (project(hidden).unflatten(-1, (self.heads, -1)).transpose(1, 2) for project in projections)
        mixed = functional.scaled_dot_product_attention(query, key, value, attention_mask, self.dropout * self.training)
        return mixed.transpose(1, 2).flatten(2), None


def fuse_attention(model: Any) -> None:
    if model.config.model_type == "megatron-bert":
        for layer in model.bert.encoder.layer:
            if not isinstance(layer.attention.self, _FusedAttention):
                layer.attention.self = _FusedAttention(layer.attention.self)


def attention_mask(model: Any, real: Tensor) -> Tensor:
    """Transformers passes a four-dimensional mask on as it is. Any other it inspects, which waits for the GPU."""
    kind = model.config.model_type
    fused = kind == "megatron-bert" or (kind in ("bert", "roberta") and model.config._attn_implementation == "sdpa")
    return real[:, None, None, :] if fused else real.long()
