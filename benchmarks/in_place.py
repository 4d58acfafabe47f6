"""Time and memory to check and divide one large file of fairseq: `python benchmarks/in_place.py MILLIONS_OF_TOKENS`."""

import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from textkiln.shards.foreign import FAIRSEQ_EOS, FAIRSEQ_HEADER
from textkiln.shards.in_place import index_in_place
from textkiln.shards.indexed import MAGIC
from textkiln.shards.inspection import gather, inspect_files
from textkiln.tokenization.build import fetch_tokenizer

LINE, LINES_AT_ONCE = 25, 40_000


def write_data(millions: int) -> None:
    lines = np.random.default_rng(0).integers(4, 1000, (LINES_AT_ONCE, LINE + 1), "<u2")
    lines[:, -1] = FAIRSEQ_EOS
    with Path("train.bin").open("wb") as data, Path("train.idx").open("wb") as index:
        index.write(FAIRSEQ_HEADER.pack(MAGIC, 1, 8, millions * LINES_AT_ONCE))
        for _ in range(millions):
            data.write(lines.tobytes())
            index.write(np.full(LINES_AT_ONCE, LINE + 1, "<i4").tobytes())
        for first in range(0, millions * LINES_AT_ONCE, LINES_AT_ONCE):
            index.write((np.arange(first, first + LINES_AT_ONCE, dtype="<i8") * lines[0].nbytes).tobytes())
    Path("dict.txt").write_text("".join(f"t{id_} 1\n" for id_ in range(4, 1000)))


def allocated() -> float:
    """In MiB. Mapped files are left out, since the kernel takes their pages back when it needs them."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name, function, *arguments) -> None:
    before = peak = allocated()
    began = time.process_time()
    (thread := threading.Thread(target=function, args=arguments)).start()
    while thread.is_alive():
        peak = max(peak, allocated())
        thread.join(0.02)
    print(f"{name}: {time.process_time() - began:.1f} s of CPU time, {peak - before:.0f} MiB")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    write_data(int(sys.argv[1]))
    fetch_tokenizer({"pretrained": "dict.txt", "dictionary": "dict.txt"}, "tokenizer")
    measure("Checking and hashing", inspect_files, "fairseq", {"file.json": "train"})
    gather("large", "fairseq", [("file.json", ["train", "train"])], ["dict.txt"], None, "corpus.json")
    layout = {"kind": "blocks", "tokens": 1022, "cross_documents": True}
    measure(
        "Dividing into blocks", index_in_place, "large", "corpus.json", "tokenizer", "tokenizer", layout, "set.json"
    )
