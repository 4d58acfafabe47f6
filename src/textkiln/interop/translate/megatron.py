"""The flags of Megatron-LM's `pretrain_bert.py`."""

from typing import Any

from textkiln.errors import UserError
from textkiln.interop.translate.allocation import batch_size
from textkiln.interop.translate.flags import NO_TRACKING, OWN_FOLDERS, Flags, Notes, number, whole

_SWITCHES = ("fp16", "bf16", "checkpoint-activations", "recompute-activations", "bert-no-binary-head", "finetune")
_RECOMPUTING = "activations-checkpoint-method recompute-method recompute-granularity"


def _split(text: str) -> dict[str, float]:
    train, valid, test = [*map(number, text.replace("/", ",").split(",")), 0.0, 0.0][:3]
    if (total := train + valid + test) <= 0:
        raise ValueError(text)
    return {"valid": round(valid / total, 12), "test": round(test / total, 12)}


def _corpus(flags: Flags) -> dict[str, Any]:
    words = [part for word in flags.words("data-path") for part in word.split()]
    files = flags.path(words, "the prefixes of the .bin and .idx files")
    if len(words) > 1:
        try:
            weights = list(map(number, words[::2]))
        except ValueError:
            weights = []  # newer releases take prefixes alone
        if weights and len(words) % 2:
            raise UserError("--data-path should have a weight before every prefix.")
        if weights and len(set(words[1::2])) == len(weights):
            files = dict(zip(words[1::2], weights, strict=True))
    flags.choose("data-impl", {"mmap": ..., "infer": ...}, None)
    flags.notes.remarks.append("If the tokenizer made each digit a word, as some forks' do, add split_digits: true.")
    return {
        "format": "megatron",
        "files": files,
        "vocab": flags.path(flags.words("vocab-file"), "the vocab.txt"),
        "lowercase": flags.choose(
            "tokenizer-type", {"BertWordPieceCase": False, "BertWordPieceLowerCase": True}, "BertWordPieceLowerCase"
        ),
        "split": flags.get("split", _split, _split("969,30,1")),
    }


def _model(flags: Flags) -> dict[str, Any]:
    dropout = flags.get("hidden-dropout", number, 0.1)
    if (of_attention := flags.get("attention-dropout", number, 0.1)) != dropout:
        flags.notes.lost.append(f"--attention-dropout {of_attention}: model.dropout also applies to attention")
    for key in ("tensor-model-parallel-size", "pipeline-model-parallel-size"):
        if flags.get(key, whole, 1) > 1:
            flags.lose(key, "training is data-parallel; performance.shard_weights saves memory")
    return {
        "layers": flags.needed("num-layers", whole, "model.layers"),
        "width": flags.needed("hidden-size", whole, "model.width"),
        "heads": flags.needed("num-attention-heads", whole, "model.heads"),
        "feed_forward": flags.get("ffn-hidden-size", whole),
        "positions": flags.get("max-position-embeddings", whole),
        "dropout": dropout,
    }


def _schedule(flags: Flags, steps: Any) -> dict[str, Any]:
    end = flags.get("lr-decay-iters", whole, steps)
    warmup = flags.get("lr-warmup-iters", whole, 0)
    if end is not ... and (share := flags.get("lr-warmup-fraction", number, 0)):
        warmup = round(share * end)
    return {
        "shape": flags.choose("lr-decay-style", {name: name for name in ("linear", "cosine", "constant")}, "linear"),
        "warmup_steps": warmup,
        "decay_steps": end,
        "final_lr": flags.get("min-lr", number),
    }


def _start(flags: Flags) -> Any:
    load = flags.get("load")
    if load is ... or (load == flags.get("save") and not flags.on("finetune")):
        if load is not ...:
            flags.notes.remarks.append(f"To start from Megatron's weights, replace `model` with `init_from: {load}`.")
        flags.needless("save load finetune", OWN_FOLDERS)
        return ...
    flags.needless("save finetune", OWN_FOLDERS)
    flags.notes.remarks.append("init_from takes the checkpoint's sizes and weights, and not its optimizer or step.")
    return load


def translate(program: str, words: list[str], resources: dict[str, Any], notes: Notes) -> dict[str, Any]:
    flags = Flags(notes).read(words, _SWITCHES, lists=["data-path"])
    steps, model, start = flags.needed("train-iters", whole, "steps"), _model(flags), _start(flags)
    if batch := flags.get("global-batch-size", whole, 0):
        flags.needless("micro-batch-size", "it is estimated; performance.micro_batch_size overrides that")
    elif per_pass := flags.get("micro-batch-size", whole, 0):
        batch = batch_size(per_pass, 1, resources, notes)
    else:
        raise UserError("pretrain_bert.py needs --global-batch-size or --micro-batch-size.")
    flags.choose("optimizer", {"adam": ...}, None)
    recomputes = [flags.on("checkpoint-activations", "recompute-activations"), *map(flags.words, _RECOMPUTING.split())]
    run = {
        "recipe": "bert-megatron",
        "init_from": start,
        "model": model if start is ... else {"dropout": model["dropout"]},
        "objective": {
            "mask_share": flags.get("mask-prob", number),
            "short_share": flags.get("short-seq-prob", number),
            "sentence_order": False if flags.on("bert-no-binary-head") else ...,
        },
        "max_length": flags.needed("seq-length encoder-seq-length", whole, "max_length"),
        "batch_size": batch,
        "steps": steps,
        "seed": flags.get("seed", whole, 1234),
        "optimizer": {
            "lr": flags.needed("lr", number, "optimizer.lr"),
            "betas": [flags.get("adam-beta1", number, 0.9), flags.get("adam-beta2", number, 0.999)],
            "eps": flags.get("adam-eps", number, 1e-8),
            "weight_decay": flags.get("weight-decay", number, 0.01),
            "clip_norm": flags.get("clip-grad", number, 1.0),
        },
        "schedule": _schedule(flags, steps),
        "checkpoint": {"keep_every_steps": flags.get("save-interval", whole)},
        "validation": {
            "every_steps": flags.get("eval-interval", whole, 1000),
            "examples": batch * flags.get("eval-iters", whole, 100),
        },
        "log_every_steps": flags.get("log-interval", whole, 100),
        "performance": {
            "precision": "bf16" if flags.on("bf16") else "fp16" if flags.on("fp16") else ...,
            "activation_checkpointing": any(recomputes) or ...,
            "loader_workers": flags.get("num-workers", whole),
        },
    }
    corpus = _corpus(flags)
    flags.lose("tensorboard-dir wandb-project", NO_TRACKING)
    flags.needless("distributed-backend DDP-impl", "textkiln sees to the ranks")
    flags.finish()
    return {"corpus": corpus, "run": run}
