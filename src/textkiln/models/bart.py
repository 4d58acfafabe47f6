"""Building BART, and running its layers without the mask checks that make the host wait for the GPU.

Shapes: B rows, S source length, T target length, D width.
"""

from typing import Any

import transformers
from torch import Tensor
from torch.nn import functional

from textkiln.config.run import Model
from textkiln.tokenization.vocabulary import Vocabulary


def build(sizes: Model, vocabulary: Vocabulary, max_length: int) -> Any:
    feed_forward = sizes.feed_forward or 4 * sizes.width
    config = transformers.BartConfig(
        vocab_size=vocabulary.size,
        max_position_embeddings=max(sizes.positions, max_length),
        d_model=sizes.width,
        encoder_layers=sizes.layers,
        decoder_layers=sizes.decoder_layers or sizes.layers,
        encoder_attention_heads=sizes.heads,
        decoder_attention_heads=sizes.heads,
        encoder_ffn_dim=feed_forward,
        decoder_ffn_dim=feed_forward,
        dropout=sizes.dropout or 0.0,
        attention_dropout=sizes.dropout or 0.0,
        activation_dropout=0.0,
        bos_token_id=vocabulary.bos,
        pad_token_id=vocabulary.pad,
        eos_token_id=vocabulary.eos,
        decoder_start_token_id=vocabulary.eos,
        forced_eos_token_id=vocabulary.eos,
    )
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.max_length = max_length + 1  # with the start token
    return model


def _embed(stack: Any, ids: Tensor) -> Tensor:
    positions = stack.embed_positions.weight[stack.embed_positions.offset :][: ids.shape[1]]
    hidden = stack.layernorm_embedding(stack.embed_tokens(ids) + positions)
    return functional.dropout(hidden, stack.dropout, stack.training)


def decode(model: Any, source: Tensor, real: Tensor | None, inputs: Tensor) -> Tensor:
    """`source` and `real` are [B, S], `inputs` [B, T]; gives [B, T, D].

    The decoder needs no mask: its padding comes last, where causal attention does not look.
    """
    encoder, decoder = model.model.encoder, model.model.decoder
    mask = None if real is None else real[:, None, None, :]
    memory = _embed(encoder, source)
    for layer in encoder.layers:
        memory = layer(memory, mask)
    hidden = _embed(decoder, inputs)
    for layer in decoder.layers:
        hidden = layer(hidden, None, memory, encoder_attention_mask=mask, use_cache=False)
    return hidden
