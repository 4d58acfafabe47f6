"""A stored tokenizer as the shards and objectives use it: one id space, without Transformers."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from textkiln.errors import UserError
from textkiln.files import read_record
from textkiln.store import TOKENIZER_RECORD

_TOKENS_TO_ADD = {"mask": "<mask>", "eos": "<|endoftext|>"}


class Vocabulary:
    def __init__(self, folder: Path, needs: str | None = None) -> None:
        """A tokenizer that lacks the special token `needs` gets it, after its last id."""
        record = read_record(folder / TOKENIZER_RECORD)
        self.folder = folder
        self.digest: str = record["digest"]
        self.size: int = record["size"]
        # The ids that another tool's files may hold: those of its dictionary, if it has one.
        self.listed: int = record.get("listed", self.size)
        # Whether it has only a dictionary, and cannot cut text.
        self.is_bare: bool = record.get("bare", False)
        self._special: dict[str, int] = record["special"]
        # The ids that the tokenizer puts before and after a single text.
        self.prefix: list[int] = record["prefix"]
        self.suffix: list[int] = record["suffix"]
        self.added: dict[str, str] = {}
        if needs and needs not in self._special and (needs != "eos" or "sep" not in self._special):
            self.added[needs], self._special[needs] = _TOKENS_TO_ADD[needs], self.size
            self.size += 1

    def _id(self, *roles: str) -> int:
        for role in roles:
            if role in self._special:
                return self._special[role]
        raise UserError(f"This objective needs a tokenizer with a {roles[0]} token, and this one has none.")

    @property
    def bos(self) -> int:
        return self._id("bos", "cls", "eos")

    @property
    def eos(self) -> int:
        return self._id("eos", "sep")

    @property
    def pad(self) -> int:
        return self._id("pad", "eos", "unk")

    @property
    def mask(self) -> int:
        return self._id("mask")

    @property
    def unknown(self) -> int | None:
        return self._special.get("unk")

    @cached_property
    def _description(self) -> dict[str, Any]:
        description: dict[str, Any] = json.loads((self.folder / "tokenizer.json").read_bytes())
        return description

    @cached_property
    def _decoder(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(self.added.values()))
        return tokenizer

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {token["id"]: token["content"] for token in self._description["added_tokens"] if token["special"]}

    @cached_property
    def _encoder(self) -> Tokenizer:
        model = self._description["model"]
        if model["type"] == "Unigram":
            # A unigram model lists its special tokens as pieces, and would match their spelling. No text holds a
            # non-character, so these names cannot match.
            pieces = enumerate(model["vocab"])
            renamed = [
                [f"\ufdd0{id_}" if id_ in self.special_tokens else piece, score] for id_, (piece, score) in pieces
            ]
            added = [
                token | {"content": f"\ufdd0{token['id']}"} if token["special"] else token
                for token in self._description["added_tokens"]
            ]
            changes = {"model": model | {"vocab": renamed}, "added_tokens": added}
        else:
            changes = {}
        plain = {"post_processor": None, "truncation": None, "padding": None}
        tokenizer = Tokenizer.from_str(json.dumps(self._description | changes | plain))
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens: text that spells one is encoded as text."""
        return [encoding.ids for encoding in self._encoder.encode_batch_fast(texts, add_special_tokens=False)]

    def normalize(self, text: str) -> str:
        normalizer = self._encoder.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def wrap(self, ids: np.ndarray, max_length: int) -> np.ndarray:
        """Cut to length, with the special tokens that the tokenizer itself puts around a text."""
        kept = ids[: max_length - len(self.prefix) - len(self.suffix)]
        return np.concatenate([self.prefix, kept, self.suffix]).astype(np.int64)

    def decode(self, ids: Any, keep_special: bool = True) -> str:
        text: str = self._decoder.decode([int(id_) for id_ in ids], skip_special_tokens=not keep_special)
        return text

    @cached_property
    def tokens(self) -> list[str]:
        """By id."""
        return [self._decoder.id_to_token(id_) or "" for id_ in range(self.size)]

    @cached_property
    def word_starts(self) -> np.ndarray:
        """For each id, whether its token begins a word."""
        tokens = self.tokens
        if continuation := self._description["model"].get("continuing_subword_prefix"):
            return np.array([not token.startswith(continuation) for token in tokens])
        starts = np.array([token.startswith(("▁", "Ġ", "Ċ")) for token in tokens])
        return starts if starts.any() else np.ones_like(starts)

    def measure(self, sentences: Sequence[str]) -> dict[str, float]:
        """The round-trip loss is the share of sentences that decoding does not restore, white space aside."""
        encoded = self.encode(sentences)
        tokens = sum(map(len, encoded))
        decoded = self._decoder.decode_batch(encoded, skip_special_tokens=False)
        changed = sum("".join(a.split()) != "".join(b.split()) for a, b in zip(sentences, decoded, strict=True))
        unknown = 0 if self.unknown is None else sum(ids.count(self.unknown) for ids in encoded)
        return {
            "tokens_per_word": tokens / max(1, sum(len(sentence.split()) for sentence in sentences)),
            "unknown_rate": unknown / max(1, tokens),
            "round_trip_loss": changed / max(1, len(sentences)),
        }


def describe(measures: dict[str, float]) -> str:
    return (
        f"{measures['tokens_per_word']:.2f} tokens per word, unknown rate {measures['unknown_rate']:.3%}, "
        f"round-trip loss {measures['round_trip_loss']:.2%}"
    )
