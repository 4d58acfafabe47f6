"""How long the full-size BERT run takes from a built model to its first batch, at its start and far into it.

The shards are sparse files of zeros with real indexes and tables: 11 links to one, with 15 billion tokens in all.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from textkiln.config.project import load_project
from textkiln.config.run import ResolvedRun
from textkiln.files import read_record, write_record
from textkiln.objectives import objective_of
from textkiln.planning.plan import Plan
from textkiln.shards.layouts import EXAMPLE
from textkiln.stream.batching import Shape
from textkiln.stream.order import Order
from textkiln.training.loader import Updates
from textkiln.training.memory import Room

ROOT = Path(__file__).resolve().parents[1]
SHARDS, EXAMPLES, SENTENCES_EACH, SENTENCE = 11, 2_680_000, 4, 128


def write_shard(folder: Path, table_name: str) -> None:
    folder.mkdir()
    count = EXAMPLES * SENTENCES_EACH
    with (folder / "text.idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, 2))
        for array in (
            np.full(count, SENTENCE, "<i4"),
            np.arange(count, dtype="<i8") * SENTENCE * 2,
            np.array([0, count]),
        ):
            file.write(array.tobytes())
    with (folder / "text.bin").open("wb") as file:
        file.truncate(count * SENTENCE * 2)
    table, edges = np.zeros(EXAMPLES, EXAMPLE), np.arange(EXAMPLES + 1) * SENTENCES_EACH
    table["first_sentence"], table["end_sentence"], table["limit"] = edges[:-1], edges[1:], 509
    table["first_token"], table["end_token"] = edges[:-1] * SENTENCE, edges[1:] * SENTENCE
    np.save(folder / table_name, table)


def full_size_run() -> ResolvedRun:
    config = {
        "corpora": {"text": {"files": "example:python-reference"}},
        "tokenizers": {"pieces": {"kind": "bpe", "corpora": "text", "vocab_size": 500}},
        "runs": {"bert": {"recipe": "bert-megatron", "data": "text", "tokenizer": "pieces"}},
    }
    Path("config.yaml").write_text(json.dumps(config))
    command = [
        sys.executable,
        "-m",
        "snakemake",
        "shards",
        "-s",
        str(ROOT / "Snakefile"),
        "--configfile",
        "config.yaml",
    ]
    subprocess.run([*command, "--cores", "1"], check=True, capture_output=True)
    run = Plan(load_project([Path("config.yaml")]), on_slurm=False, cores=1, dry_run=True).runs.run("bert")
    dataset = read_record(path := Path(run.datasets["text"]))
    write_shard(Path("shard-0"), dataset["table"])
    for index in range(1, SHARDS):
        shutil.copytree("shard-0", f"shard-{index}", copy_function=os.link)
    like = dataset["splits"]["train"][0] | {"examples": EXAMPLES, "tokens": 509 * EXAMPLES}
    dataset["splits"]["train"] = [like | {"path": f"shard-{index}"} for index in range(SHARDS)]
    write_record(path, dataset)
    return run


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        run = full_size_run()
        for step in (1, 400_001):
            began = time.perf_counter()
            update = Updates(objective_of(run), Order.of(run), Room(Shape(64 * 512, 512, 16)), rank=17, ranks=64)[step]
            seconds, examples = time.perf_counter() - began, sum(len(batch["input_ids"]) for batch in update["batches"])
            own = int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024
            print(f"step {step:,}: {examples} examples in {seconds:.2f} s; {own} MiB of the process's own memory")


if __name__ == "__main__":
    main()
