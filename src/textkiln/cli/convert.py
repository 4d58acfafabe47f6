"""Turn a fairseq BART or Megatron BERT checkpoint into a Transformers folder."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a .pt file, or the folder that Megatron saves to")
    parser.add_argument("out", type=Path, help="the folder to make")
    parser.add_argument("--vocab", required=True, metavar="FILE", help="fairseq's dict.txt or Megatron's vocab.txt")
    parser.add_argument("--tokenizer", metavar="FILE", help="for fairseq: the SentencePiece model or tokenizer.json")
    parser.add_argument("--split-digits", action="store_true", help="for Megatron: each digit was a word of its own")


def run(arguments: argparse.Namespace) -> None:
    from textkiln.interop.convert import convert

    convert(arguments.checkpoint, arguments.out, arguments.vocab, arguments.tokenizer, arguments.split_digits)
