"""Building text generators: GPT-2 and mT5 from scratch, and an encoder-decoder out of one pretrained encoder."""

import copy
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from textkiln.config.run import Model
from textkiln.errors import UserError
from textkiln.models.loading import load_pretrained
from textkiln.tokenization.vocabulary import Vocabulary


def family(config: Any) -> str:
    """encoder-decoder, encoder or causal."""
    if config.is_encoder_decoder:
        return "encoder-decoder"
    if config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UserError(f"init_from gives a {config.model_type} model, which Transformers cannot make write text.")
    masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return "encoder" if masked and not getattr(config, "is_decoder", False) else "causal"


def build_gpt2(sizes: Model, vocabulary: Vocabulary, max_length: int) -> Any:
    config = transformers.GPT2Config(
        vocab_size=vocabulary.size,
        n_positions=max(sizes.positions, max_length),
        n_embd=sizes.width,
        n_layer=sizes.layers,
        n_head=sizes.heads,
        n_inner=sizes.feed_forward,
        bos_token_id=vocabulary.eos,
        eos_token_id=vocabulary.eos,
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), sizes.dropout or 0.0),
    )
    return transformers.GPT2LMHeadModel(config)


def build_mt5(sizes: Model, vocabulary: Vocabulary) -> Any:
    config = transformers.MT5Config(
        vocab_size=vocabulary.size,
        d_model=sizes.width,
        d_kv=sizes.width // sizes.heads,
        d_ff=sizes.feed_forward or 8 * sizes.width // 3,
        num_layers=sizes.layers,
        num_decoder_layers=sizes.decoder_layers or sizes.layers,
        num_heads=sizes.heads,
        dropout_rate=sizes.dropout or 0.0,
        pad_token_id=vocabulary.pad,
        eos_token_id=vocabulary.eos,
        decoder_start_token_id=vocabulary.pad,
    )
    model = transformers.MT5ForConditionalGeneration(config)
    # mT5's output matrix is its own, whatever MT5Config says. Loading keeps two that differ apart.
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * sizes.width**-0.5)
    return model


def warm_start(folder: str, config: Any, vocabulary: Vocabulary, max_length: int, tied: bool) -> Any:
    """Both halves start as the encoder. Only the decoder's cross-attention is new."""
    as_decoder = copy.deepcopy(config)
    as_decoder.update({"is_decoder": True, "add_cross_attention": True, "use_cache": True})
    encoder = load_pretrained(transformers.AutoModel, folder, config, vocabulary, max_length)
    decoder = load_pretrained(transformers.AutoModelForCausalLM, folder, as_decoder, vocabulary, max_length)
    model = transformers.EncoderDecoderModel(encoder=encoder, decoder=decoder)
    ids = {"decoder_start_token_id": vocabulary.bos, "eos_token_id": vocabulary.eos, "pad_token_id": vocabulary.pad}
    model.config.update(ids)
    if tied:
        shared = dict(decoder.base_model.named_parameters())
        for name in shared.keys() & dict(encoder.named_parameters()).keys():
            _set_parameter(encoder, name, shared[name])
    return model


def untie(model: Any) -> None:
    """Transformers no longer ties an encoder to its decoder, so an export holds two equal copies."""
    for name, parameter in list(model.encoder.named_parameters()):
        _set_parameter(model.encoder, name, torch.nn.Parameter(parameter.detach().clone()))


def _set_parameter(model: Any, name: str, parameter: torch.nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, parameter)
