"""One node's torchrun: `python -m textkiln.cluster.node HEAD_INDEX TORCHRUN_ARGUMENTS...`.

Plain torchrun answers SIGTERM by killing its workers after 30 s and dies of SIGUSR1. Here both ask the ranks to save
and stop, also on sites where Slurm signals only the task itself.
"""

import os
import sys

from textkiln.cluster.pulse import Launch, on_stop_signals, when_orphaned


def main() -> None:
    launch = Launch.current()
    assert launch
    on_stop_signals(launch.stop_file.touch)
    when_orphaned(launch.stop_file.touch)

    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    # The node where the launcher chose the port comes first.
    node = (int(os.environ.get("SLURM_NODEID", 0)) - int(sys.argv[1])) % launch.nodes
    try:
        torchrun([f"--node-rank={node}", "--signals-to-handle=SIGQUIT", *sys.argv[2:]])
    except ChildFailedError as error:
        # Slurm now kills the other nodes' ranks, too soon for their last beats to tell who went first.
        launch.death_file(error.get_first_failure()[0]).touch()
        sys.exit(1)


if __name__ == "__main__":
    main()
