"""The BERT of Megatron-LM's `pretrain_bert.py` as Transformers' MegatronBert."""

import logging
import re
from typing import Any

import torch
import transformers
from torch import Tensor

from textkiln.errors import UserError
from textkiln.interop.pickles import as_dict
from textkiln.interop.weights import fill
from textkiln.tokenization.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_STACK = r"language_model\.(?:encoder|transformer)"
_LAYER = rf"{_STACK}\.layers\.(\d+)"
# Modules, with the spellings of several releases.
_NAMES = {
    r"language_model\.embedding\.(word|position)_embeddings": r"bert.embeddings.\1_embeddings",
    r"language_model\.embedding\.tokentype_embeddings": "bert.embeddings.token_type_embeddings",
    rf"{_LAYER}\.input_(?:layer)?norm": r"bert.encoder.layer.\1.attention.ln",
    rf"{_LAYER}\.(?:self_)?attention\.query_key_value": r"bert.encoder.layer.\1.attention.self",
    rf"{_LAYER}\.(?:self_)?attention\.dense": r"bert.encoder.layer.\1.attention.output.dense",
    rf"{_LAYER}\.post_attention_(?:layer)?norm": r"bert.encoder.layer.\1.ln",
    rf"{_LAYER}\.mlp\.dense_h_to_4h": r"bert.encoder.layer.\1.intermediate.dense",
    rf"{_LAYER}\.mlp\.dense_4h_to_h": r"bert.encoder.layer.\1.output.dense",
    rf"{_STACK}\.final_(?:layer)?norm": "bert.encoder.ln",
    r"language_model\.pooler\.dense": "bert.pooler.dense",
    r"lm_head\.dense": "cls.predictions.transform.dense",
    r"lm_head\.(?:layer)?norm": "cls.predictions.transform.LayerNorm",
    "lm_head": "cls.predictions",
    "binary_head": "cls.seq_relationship",
}
_PARTITIONS = ("model_parallel_size", "tensor_model_parallel_size", "pipeline_model_parallel_size")
_OTHER_FUNCTIONS = ("apply_residual_connection_post_layernorm", "apply_layernorm_1p", "squared_relu", "swiglu")
# Megatron's tokenizer appends [BOS] and [EOS] to the vocabulary.
_APPENDED_TOKENS = 2


def is_megatron(checkpoint: dict[str, Any]) -> bool:
    return "language_model" in checkpoint.get("model", ()) or "model0" in checkpoint


def is_lowercased(checkpoint: dict[str, Any]) -> bool:
    return as_dict(checkpoint.get("args")).get("tokenizer_type") == "BertWordPieceLowerCase"


def _flat(state: dict[str, Any], prefix: str = "") -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key, value in state.items():
        if isinstance(value, dict):
            tensors |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value
    return tensors


def _unfused(fused: Tensor, heads: int, version: float) -> dict[str, Tensor]:
    """The rows run by head, then query, key and value, then channel. Before version 2 they were nested otherwise."""
    nesting = (heads, 3, -1) if version >= 2 else (heads, -1, 3) if version == 1 else (3, heads, -1)
    parts = fused.unflatten(0, nesting).unbind(1 if version >= 2 else 2 if version == 1 else 0)
    return {name: part.flatten(0, 1) for name, part in zip(("query", "key", "value"), parts, strict=True)}


def _weights_of(checkpoint: dict[str, Any], heads: int) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for name, weight in _flat(checkpoint["model"]).items():
        module, _, kind = name.rpartition(".")
        module = next(
            (match.expand(new) for old, new in _NAMES.items() if (match := re.fullmatch(old, module))), module
        )
        if module.endswith("attention.self"):
            parts = _unfused(weight, heads, checkpoint.get("checkpoint_version", 0))
            weights |= {f"{module}.{part}.{kind}": rows for part, rows in parts.items()}
        else:
            weights[f"{module}.{kind}"] = weight
    return weights


def _activation(arguments: dict[str, Any]) -> str:
    """The layers' form of GELU, since everything that is fine-tuned depends on those."""
    if arguments.get("openai_gelu"):
        return "gelu_pytorch_tanh"
    if not arguments.get("bias_gelu_fusion", True):
        return "gelu"
    log.warning(
        "Megatron used tanh GELU in the layers and exact GELU in the masked-token head. Transformers has one setting, "
        "so the hidden states are Megatron's, and the masked-token logits differ slightly."
    )
    return "gelu_pytorch_tanh"


def to_transformers(checkpoint: dict[str, Any], vocabulary: Vocabulary) -> Any:
    arguments = as_dict(checkpoint.get("args"))
    if split := [key for key in _PARTITIONS if (arguments.get(key) or 1) > 1]:
        raise UserError(
            f"it is one of several partitions ({split[0]} is {arguments[split[0]]}). Merge them in Megatron"
        )
    if other := [key for key in _OTHER_FUNCTIONS if arguments.get(key)]:
        raise UserError(f"it was trained with {other[0]}, which Transformers' MegatronBert does not have")
    if "lm_head" not in checkpoint["model"]:
        raise UserError("it has no masked-token head, so it does not come from pretrain_bert.py")
    weights = _weights_of(checkpoint, arguments["num_attention_heads"])
    rows, width = weights["bert.embeddings.word_embeddings.weight"].shape
    spare = _APPENDED_TOKENS + arguments.get("vocab_extra_ids", 0) + arguments.get("make_vocab_size_divisible_by", 128)
    if not 0 <= rows - vocabulary.size < spare:
        raise UserError(
            f"it has {rows:,} embeddings, which is not the vocabulary's {vocabulary.size:,} with Megatron's padding. "
            "Is it the vocabulary that the model was trained with?"
        )
    segments = weights.setdefault("bert.embeddings.token_type_embeddings.weight", torch.zeros(2, width))
    config = transformers.MegatronBertConfig(
        vocab_size=rows,  # the padding took part in the softmax
        max_position_embeddings=arguments["max_position_embeddings"],
        type_vocab_size=len(segments),
        hidden_size=width,
        num_hidden_layers=arguments["num_layers"],
        num_attention_heads=arguments["num_attention_heads"],
        intermediate_size=arguments.get("ffn_hidden_size") or 4 * width,
        hidden_act=_activation(arguments),
        hidden_dropout_prob=float(arguments.get("hidden_dropout", 0.1)),
        attention_probs_dropout_prob=float(arguments.get("attention_dropout", 0.1)),
        layer_norm_eps=arguments.get("layernorm_epsilon") or arguments.get("norm_epsilon") or 1e-5,
        pad_token_id=vocabulary.pad,
        use_cache=False,
    )
    has_order_head = "binary_head" in checkpoint["model"]
    model = (transformers.MegatronBertForPreTraining if has_order_head else transformers.MegatronBertForMaskedLM)(
        config
    )
    fill(model, weights)
    return model
