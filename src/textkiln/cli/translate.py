"""Print the configuration for a command line of fairseq, Megatron, Transformers' Trainer or Hydra."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--sbatch FILE] -- COMMAND FLAGS..."
    parser.add_argument(
        "--sbatch", type=Path, metavar="FILE", help="a job script, whose #SBATCH lines become resources"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="with its launcher; as words, or as one quoted text")


def run(arguments: argparse.Namespace) -> None:
    from textkiln.interop.translate import translate

    words = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    text, to_read = translate(words, arguments.sbatch)
    print(text, end="")
    if to_read and not sys.stdout.isatty():
        print(to_read, end="", file=sys.stderr)
