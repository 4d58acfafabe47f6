"""The tokenizer stage: train or load one, and store it as a Transformers folder with our record beside it."""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from tokenizers import Tokenizer

from textkiln.config.data import PretrainedTokenizer, TrainedTokenizer, at_revision
from textkiln.errors import UserError
from textkiln.files import atomic_folder, digest, local_path, read_record, write_record
from textkiln.store import TOKENIZER_RECORD
from textkiln.tokenization import foreign, trainers
from textkiln.tokenization.sample import sample_sentences, sample_to_measure
from textkiln.tokenization.vocabulary import Vocabulary, describe

log = logging.getLogger(__name__)

_ROLES = ("bos", "eos", "pad", "unk", "mask", "cls", "sep")
_SINGLE_FILES: dict[str, Callable[[Path], Tokenizer]] = {
    ".json": lambda path: Tokenizer.from_file(str(path)),
    ".model": foreign.from_sentencepiece,
}


def train_tokenizer(
    name: str, tokenizer: dict[str, Any], manifests: dict[str, str], folder: str, adopt: str | None
) -> None:
    """`adopt` is the tokenizer that this name had until it was frozen."""
    settings = TrainedTokenizer(**tokenizer)
    with atomic_folder(Path(folder)) as partial:
        if adopt:
            shutil.copytree(adopt, partial, dirs_exist_ok=True)
            log.info("Tokenizer %s is frozen as it is.", name)
            return
        corpora = {corpus: read_record(Path(path)) for corpus, path in manifests.items()}
        in_order = sorted(corpora.values(), key=lambda manifest: manifest["digests"]["train"])
        sentences = sample_sentences(in_order, settings.sample_size, settings.sample_temperature, settings.seed)
        if not any(sentence.strip() for sentence in sentences):
            raise UserError(f"tokenizers.{name}: the sample is empty. Raise sample_size.")
        log.info("Training tokenizer %s (%s) on %s sentences.", name, settings.kind, f"{len(sentences):,}")
        try:
            trained = _wrap(*trainers.train(settings, sentences))
        except UserError as error:
            raise UserError(f"tokenizers.{name}: {error}") from None
        _save(trained, partial, settings.identity(exclude={"corpora", "frozen"}))
        vocabulary = Vocabulary(partial)
        for corpus, manifest in corpora.items():
            log.info("On %s: %s.", corpus, describe(vocabulary.measure(sample_to_measure(manifest))))


def fetch_tokenizer(tokenizer: dict[str, Any], folder: str) -> None:
    settings = PretrainedTokenizer(**tokenizer)
    path = local_path(settings.pretrained)
    facts: dict[str, Any] = {}
    try:
        if settings.dictionary:
            loaded, facts = _with_dictionary(path, settings, local_path(settings.dictionary))
        else:
            loaded = _load(path, settings)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise UserError(f"No tokenizer can be loaded from '{settings.pretrained}': {error}") from None
    # For a model without tokenizer files, Transformers makes up one of special tokens only.
    if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(loaded.all_special_ids) + 1:
        raise UserError(f"'{settings.pretrained}' has no tokenizer that the `tokenizers` library can run.")
    with atomic_folder(Path(folder)) as partial:
        _save(loaded, partial, {}, revision=None if path.exists() else _hub_revision(settings.pretrained), **facts)
    log.info("Loaded the tokenizer of %s: %s tokens.", settings.pretrained, f"{len(loaded):,}")


def _load(path: Path, settings: PretrainedTokenizer) -> Any:
    if path.suffix == ".txt":
        return _from_vocabulary(path, settings)
    if path.suffix in _SINGLE_FILES:
        return _with_usual_specials(_SINGLE_FILES[path.suffix](path), path)
    name, revision = (str(path), None) if path.exists() else at_revision(settings.pretrained)
    return transformers.AutoTokenizer.from_pretrained(name, revision=revision)


def _hub_revision(name: str) -> str | None:
    """Of what has just been loaded."""
    name, revision = at_revision(name)
    files = ("tokenizer_config.json", "config.json")
    cached = (huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in files)
    return next((Path(file).parent.name for file in cached if isinstance(file, str)), None)


def _with_dictionary(path: Path, settings: PretrainedTokenizer, dictionary: Path) -> tuple[Any, dict[str, Any]]:
    """Also gives what its record says of the dictionary."""
    counts, bare = foreign.read_dictionary(dictionary), path == dictionary
    if bare:
        tokenizer = foreign.of_dictionary(list(counts))
    else:
        read = _SINGLE_FILES.get(path.suffix)
        original = read(path) if read else _load(path, settings).backend_tokenizer
        try:
            tokenizer = foreign.renumbered(original, counts)
        except UserError as error:
            raise UserError(f"{path} does not go with {dictionary}: {error}.") from None
    return _wrap(tokenizer, trainers.BART_SPECIALS), {"listed": len(counts), "bare": bare}


def _from_vocabulary(path: Path, settings: PretrainedTokenizer) -> Any:
    tokens = [line.strip(" \t") for line in path.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")]
    if missing := [token for token in trainers.BERT_SPECIALS.values() if token not in tokens]:
        raise UserError(f"{path} is no WordPiece vocabulary with one token a line: it lacks {', '.join(missing)}.")
    normalizer = trainers.text_normalizer("none", settings.lowercase, settings.strip_accents)
    return _wrap(trainers.wordpiece_from(tokens, normalizer, settings.split_digits), trainers.BERT_SPECIALS)


def _with_usual_specials(tokenizer: Tokenizer, path: Path) -> Any:
    for specials in (trainers.BERT_SPECIALS, trainers.BART_SPECIALS):
        present = {role: token for role, token in specials.items() if tokenizer.token_to_id(token) is not None}
        if present.keys() & {"sep", "eos"}:
            return _wrap(tokenizer, present)
    raise UserError(f"{path} has neither </s> nor [SEP]. Name its folder, whose other files tell the special tokens.")


def _wrap(tokenizer: Tokenizer, specials: dict[str, str]) -> Any:
    inputs = ["input_ids", *(["token_type_ids"] if "cls" in specials else []), "attention_mask"]
    named = {f"{role}_token": token for role, token in specials.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=inputs, **named)


def _save(tokenizer: Any, folder: Path, settings: dict[str, Any], **facts: Any) -> None:
    tokenizer.save_pretrained(folder)
    special = {role: id_ for role in _ROLES if (id_ := getattr(tokenizer, f"{role}_token_id")) is not None}
    probe = tokenizer.backend_tokenizer.encode("a")
    text = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    record = {
        "digest": digest([json.loads((folder / "tokenizer.json").read_bytes()), special]),
        "size": max(tokenizer.get_vocab().values()) + 1,
        "special": special,
        "prefix": probe.ids[: text[0]],
        "suffix": probe.ids[text[-1] + 1 :],
        "settings": settings,
    }
    write_record(folder / TOKENIZER_RECORD, record | facts)
