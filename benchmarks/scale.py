"""Time and peak memory of each data stage, on one file of each size in MB; and a dry run over 1,000 files.

The text is simulated: the reference novels' sentences, drawn at random into documents. One word in fifty gets a new
ending, so that the vocabulary keeps growing as real text's does.
"""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

from speed.workloads import ROOT

from textkiln.config.project import load_project
from textkiln.corpus.sentences import split_sentences
from textkiln.planning.plan import Plan


def write_text(data: Path, megabytes: int) -> None:
    lines = (
        line
        for path in sorted(data.glob("pretrain_*/*.gz"))
        for line in gzip.decompress(path.read_bytes()).splitlines()
    )
    sentences = [each.strip() for line in lines for each in split_sentences(json.loads(line)["text"], "en")]
    draw = random.Random(0)
    with Path("text.jsonl").open("wb") as file:
        while file.tell() < megabytes * 10**6:
            chosen = draw.choices(sentences, k=draw.randint(2, 22))
            for at in draw.choices(range(len(chosen)), k=len(chosen) // 3):
                chosen[at] = chosen[at].replace(" ", f"{draw.getrandbits(20):x} ", 1)
            file.write(json.dumps({"text": " ".join(chosen)}, ensure_ascii=False).encode() + b"\n")


def write_config(files: str, tokenizer: dict[str, str], **corpus: str) -> None:
    config = {
        "corpora": {"text": {"files": files, **corpus}},
        "tokenizers": {"pieces": {"corpora": "text", "vocab_size": 32000, **tokenizer}},
        "runs": {"bart": {"recipe": "bart-denoising", "data": "text", "tokenizer": "pieces"}},
    }
    Path("config.yaml").write_text(json.dumps(config))


def stages() -> dict[str, list[tuple[float, float]]]:
    """CPU seconds and peak MiB of each job, by rule."""
    plan, found = Plan(load_project([Path("config.yaml")]), on_slurm=False, cores=1, dry_run=False), defaultdict(list)
    while jobs := [job for job in plan.target("shards") if not job.ticket.exists()]:
        job = next(job for job in jobs if all(need.ticket.exists() for need in plan.needs(job)))
        script = ROOT / "workflow_scripts" / f"{job.rule}.py"
        _, status, used = os.wait4(subprocess.Popen([sys.executable, "-P", script, job.ticket]).pid, 0)
        if status:
            sys.exit(f"{job.rule} has failed.")
        job.ticket.touch()
        found[job.rule].append((used.ru_utime + used.ru_stime, used.ru_maxrss / 1024))
    return found


def dry_run_seconds() -> float:
    Path("many").mkdir()
    for index in range(1000):
        Path(f"many/{index}.jsonl").write_text(f'{{"text": "Text number {index}."}}\n' * 50)
    write_config("many/*.jsonl", {"kind": "bpe"}, shard_size="1K")
    command = [sys.executable, "-m", "snakemake", "-n", "-s", ROOT / "Snakefile", "--configfile", "config.yaml"]
    began = time.perf_counter()
    subprocess.run([*command, "--profile", ROOT / "profiles/slurm"], check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--kind", default="byte-bpe", help="of the tokenizer")
    parser.add_argument("--deduplicate", default="exact")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data")
    options = parser.parse_args()
    data = options.data.resolve()
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            write_text(data, size)
            write_config("text.jsonl", {"kind": options.kind}, deduplicate=options.deduplicate)
            for rule, jobs in stages().items():
                seconds, peaks = zip(*jobs, strict=True)
                print(
                    f"{size} MB, {rule}: {len(jobs)} job(s), {sum(seconds):.1f} CPU s, {max(peaks):.0f} MiB", flush=True
                )
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        print(f"A dry run over 1,000 files: {dry_run_seconds():.1f} s")


if __name__ == "__main__":
    main()
