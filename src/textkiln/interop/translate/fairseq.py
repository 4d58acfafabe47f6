"""The flags of `fairseq-train --task denoising`."""

from typing import Any

from textkiln.config.fairseq import REPLACE_LENGTH
from textkiln.errors import UserError
from textkiln.interop.translate.allocation import batch_size
from textkiln.interop.translate.flags import NO_TRACKING, OWN_FOLDERS, Flags, Notes, number, whole

_ARCHITECTURES = {"bart_base": (6, 768, 12), "bart_large": (12, 1024, 16)}
_SHAPES = {"polynomial_decay": "linear", "cosine": "cosine", "inverse_sqrt": "inverse-sqrt", "fixed": "constant"}
_OF_BART = "share-all-embeddings share-decoder-input-output-embed layernorm-embedding no-scale-embedding"
_OF_BART += " encoder-learned-pos decoder-learned-pos"
_OF_VALIDATION = "skip-invalid-size-inputs-valid-test ignore-unused-valid-subsets combine-valid-subsets"
_RESETS = "reset-optimizer reset-dataloader reset-meters reset-lr-scheduler"
_SWITCHES = f"{_OF_BART} {_OF_VALIDATION} {_RESETS} fp16 memory-efficient-fp16 amp bf16 cpu checkpoint-activations"
_SWITCHES += " disable-validation no-epoch-checkpoints no-progress-bar find-unused-parameters"


def _betas(text: str) -> list[float]:
    first, second = map(number, text.strip("'\"()[] ").split(","))
    return [first, second]


def _first(flags: Flags, key: str, kind: Any, default: Any) -> Any:
    """fairseq takes a value for each epoch."""
    if "," in (text := flags.get(key, str, "").strip("[], ")):
        flags.notes.lost.append(f"--{key} {text}: only the first value is taken")
    return flags.get(key, lambda text: kind(text.strip("[]").split(",")[0]), default)


def _model(flags: Flags) -> dict[str, Any]:
    if (name := flags.get("arch a", str, "bart_base")) not in _ARCHITECTURES:
        raise UserError(f"--arch {name} has no recipe. There is one for {' and '.join(_ARCHITECTURES)}.")
    layers, width, heads = _ARCHITECTURES[name]
    sizes = {
        "embed-dim": flags.get("encoder-embed-dim", whole, width),
        "ffn-embed-dim": flags.get("encoder-ffn-embed-dim", whole, 4 * width),
        "attention-heads": flags.get("encoder-attention-heads", whole, heads),
    }
    for key, size in sizes.items():
        if (other := flags.get(f"decoder-{key}", whole, heads if key == "attention-heads" else size)) != size:
            flags.notes.lost.append(f"--decoder-{key} {other}: the decoder gets the encoder's {size}")
    dropout, of_attention = flags.get("dropout", number, 0.1), flags.get("attention-dropout", number, 0.0)
    if dropout != of_attention:
        flags.notes.lost.append(f"--attention-dropout {of_attention}: model.dropout also applies to attention")
    if flags.get("activation-dropout relu-dropout", number, 0):
        flags.lose("activation-dropout relu-dropout", "BART is built without it")
    flags.choose("activation-fn", {"gelu": ...}, None)
    flags.needless(_OF_BART, "BART is built so")
    return {
        "layers": flags.get("encoder-layers", whole, layers),
        "decoder_layers": flags.get("decoder-layers", whole, layers),
        "width": sizes["embed-dim"],
        "heads": sizes["attention-heads"],
        "feed_forward": sizes["ffn-embed-dim"],
        "positions": max(flags.get(f"max-{side}-positions", whole, 1024) for side in ("source", "target")),
        "dropout": dropout,
    }


def _objective(flags: Flags) -> dict[str, Any]:
    flags.choose("criterion", {"cross_entropy": ...}, None)
    flags.choose("mask-length", {"span-poisson": ...}, "subword")
    if shuffled := max(0.0, flags.get("permute-sentences", number, 0.0)):
        flags.notes.remarks.append(
            "fairseq never acts on --permute-sentences, and textkiln does: it shuffles the lines of a block. "
            "For what fairseq did, set shuffle_sentences: 0."
        )
    if not flags.get("permute", number, 1):
        flags.needless("permute", "it is off")
    flags.lose("permute", "single tokens are not shuffled")
    return {
        "mask_share": flags.get("mask", number, 0.0),
        "mean_span_length": flags.get("poisson-lambda", number, 3.0),
        "masks_per_span": flags.choose("replace-length", {str(n): name for name, n in REPLACE_LENGTH.items()}, "0"),
        "random_token_share": flags.get("mask-random", number),
        "insert_share": flags.get("insert", number),
        "shuffle_sentences": shuffled,
        "rotate": flags.get("rotate", number, 0.5),
        "cross_documents": flags.choose("sample-break-mode", {"complete": True, "complete_doc": False}, "complete_doc"),
    }


def _schedule(flags: Flags, steps: Any) -> dict[str, Any]:
    shape = flags.choose("lr-scheduler", _SHAPES, "fixed", "linear")
    warmup = flags.get("warmup-updates", whole, 4000 if shape == "inverse-sqrt" else 0)
    schedule = {"shape": shape, "warmup_steps": warmup}
    if shape == "linear":
        if flags.get("power", number, 1) != 1:
            flags.lose("power", "the decay is linear")
        end = flags.needed("total-num-update", whole, "schedule.decay_steps")
        return schedule | {"decay_steps": end, "final_lr": flags.get("end-learning-rate", number)}
    if shape == "cosine":
        period, final = flags.get("lr-period-updates", whole, -1), flags.get("min-lr", number, 0.0)
        start = flags.get("warmup-init-lr", number, -1)
        end = warmup + period if period > 0 else None if steps is ... else steps
        return schedule | {"decay_steps": end, "start_lr": final if start < 0 else start, "final_lr": final}
    return schedule


def _data(flags: Flags) -> tuple[Any, int]:
    """The folders, and how many they are."""
    words = flags.positional[:1]
    del flags.positional[:1]
    folders = [folder for word in words for folder in map(str.strip, word.split(":")) if folder]
    flags.choose("train-subset", {"train": ...}, None)
    flags.choose("valid-subset", {"valid": ...}, None)
    flags.choose("dataset-impl", {"mmap": ...}, None)
    flags.needless(f"shorten-method {_OF_VALIDATION}", "over-long lines are cut, and every validation file is read")
    return flags.path(list(dict.fromkeys(folders)), "the data-bin folders"), len(folders) or 1


def _saving(flags: Flags) -> dict[str, Any]:
    every, kept = flags.get("save-interval-updates", whole, 0), flags.get("keep-interval-updates", whole, 0)
    flags.lose(
        "save-interval", "it counts folders. A run saves every 30 minutes and at the time limit; see `checkpoint`"
    )
    flags.needless("save-dir no-epoch-checkpoints", OWN_FOLDERS)
    return {"every_steps": every or ..., "keep_last": kept} if kept > 0 else {"keep_every_steps": every or ...}


def translate(program: str, words: list[str], resources: dict[str, Any], notes: Notes) -> dict[str, Any]:
    flags = Flags(notes).read(words, _SWITCHES.split())
    if (task := flags.get("task", str, "denoising")) != "denoising":
        raise UserError(f"--task {task} has no recipe. There is one for denoising.")
    folders, count = _data(flags)
    length, model = flags.get("tokens-per-sample", whole, 512), _model(flags)
    steps, epochs = flags.get("max-update", whole, 0) or ..., flags.get("max-epoch", whole, 0)
    if steps is not ...:
        flags.lose("max-epoch", "--max-update sets the length")
    elif not epochs:
        notes.to_do.append("The command trains without end: check the recipe's steps.")
    fitting = [flags.get("batch-size max-sentences", whole, 0), flags.get("max-tokens", whole, 0) // max(1, length)]
    if not any(fitting):
        raise UserError("fairseq-train needs --batch-size, or a --max-tokens of at least --tokens-per-sample.")
    if fitting[1]:
        notes.remarks.append("--max-tokens is taken as that many tokens of full-length blocks.")
    ranks = flags.get("distributed-world-size", whole, 0)
    batch = batch_size(min(filter(None, fitting)), _first(flags, "update-freq", whole, 1), resources, notes, ranks)
    if flags.get("restore-file", str, "checkpoint_last.pt") == "checkpoint_last.pt":
        flags.needless("restore-file", OWN_FOLDERS)
    if (start := flags.get("finetune-from-model restore-file")) is not ...:
        notes.remarks.append("init_from takes the checkpoint's sizes and weights, and not its optimizer or step.")
    flags.choose("optimizer", {"adam": ...}, None)
    is_validated = not flags.on("disable-validation")
    run = {
        "recipe": "bart-denoising",
        "order": "by-shard" if count > 1 else ...,
        "init_from": start,
        "model": model if start is ... else {"dropout": model["dropout"]},
        "objective": _objective(flags),
        "max_length": length,
        "batch_size": batch,
        "steps": steps,
        "epochs": epochs / count if epochs and steps is ... else ...,  # fairseq's epoch is one folder
        "seed": flags.get("seed", whole, 1),
        "optimizer": {
            "lr": _first(flags, "lr", number, 0.25),
            "betas": flags.get("adam-betas", _betas, [0.9, 0.999]),
            "eps": flags.get("adam-eps", number, 1e-8),
            "weight_decay": flags.get("weight-decay wd", number, 0.0),
            "clip_norm": flags.get("clip-norm", number, 0.0),
        },
        "schedule": _schedule(flags, steps),
        "checkpoint": _saving(flags),
        "validation": {
            "every_steps": flags.get("validate-interval-updates", whole, 0) or ...,
            "examples": ... if is_validated else 0,
        },
        "log_every_steps": flags.get("log-interval", whole, 100),
        "performance": {
            "precision": "fp16" if flags.on("fp16", "memory-efficient-fp16", "amp") else ...,
            "activation_checkpointing": flags.on("checkpoint-activations") or ...,
            "loader_workers": flags.get("num-workers", whole),
            "device": "cpu" if flags.on("cpu") else ...,
        },
    }
    if "memory-efficient-fp16" in flags:
        notes.remarks.append("Unlike with --memory-efficient-fp16, master weights are fp32.")
    notes.remarks.append(
        "To export a tokenizer, give the corpus its SentencePiece model or tokenizer.json as `tokenizer`."
    )
    flags.needless(_RESETS, "init_from takes only weights")
    flags.needless("log-format no-progress-bar", "the log is metrics.jsonl")
    flags.lose("tensorboard-logdir wandb-project", NO_TRACKING)
    flags.needless(
        "ddp-backend distributed-backend distributed-port distributed-init-method find-unused-parameters "
        "required-batch-size-multiple fp16-init-scale fp16-scale-window",
        "textkiln sees to ranks, passes and the loss scale",
    )
    flags.finish()
    return {"corpus": {"format": "fairseq", "files": folders}, "run": run}
