"""fairseq's side of two CPU rows. Runs in fairseq's environment, and prints its work and CPU seconds as JSON."""

import json
import sys
import time

import torch
from fairseq import options, tasks
from fairseq_cli import preprocess


def binarise(flags: list[str]) -> dict[str, float]:
    arguments = options.get_preprocessing_parser().parse_args(flags)
    began = time.process_time()
    preprocess.main(arguments)
    return {"seconds": time.process_time() - began}


def examples(flags: list[str]) -> dict[str, float]:
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    arguments = options.parse_args_and_arch(options.get_training_parser(), flags)
    task = tasks.setup_task(convert_namespace_to_omegaconf(arguments).task)
    task.load_dataset("train")
    dataset = task.dataset("train")
    dataset.set_epoch(1)
    began = time.process_time()
    batches = [dataset.collater([dataset[at] for at in range(start, start + 8)]) for start in range(0, 800, 8)]
    seconds = time.process_time() - began
    return {"seconds": seconds, "examples": 800, "tokens": sum(batch["ntokens"] for batch in batches)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps({"binarise": binarise, "examples": examples}[sys.argv[1]](sys.argv[2:])))
