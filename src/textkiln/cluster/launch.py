"""Starting a job's ranks, on this machine or across an allocation, and following them to their end."""

import logging
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from textkiln.cluster import slurm
from textkiln.cluster.jobs import Job
from textkiln.cluster.pulse import Launch, on_stop_signals
from textkiln.cluster.watch import Ending, Watch
from textkiln.config.resources import Resources
from textkiln.errors import UserError

log = logging.getLogger(__name__)

# After one rank fails, the others get this long to say what they saw.
_LAST_WORDS_SECONDS = 3


class Launcher:
    def __init__(self, job: Job, orders: dict[str, Any]) -> None:
        self.job = job
        self.resources = Resources(**orders["resources"])
        self.on_slurm: bool = orders["on_slurm"]
        self._cores: int = orders["cores"]
        self._name: str = orders["run"]["name"]
        self._cpu_only = self.resources.wants_cpu or orders["run"]["settings"]["performance"]["device"] == "cpu"
        self.signalled = threading.Event()
        on_stop_signals(self.signalled.set)

    def run(self, module: str, orders: Path, output: Path, last_step: int | None = None) -> Ending:
        """Run the module's `work` in every rank, appending what they print to `output`.

        With `last_step`, the ranks train: they are shown as a progress bar, and can be asked to save and stop.
        """
        return self.run_program(["textkiln.cluster.rank", module, str(orders)], output, last_step)

    def run_program(self, program: list[str], output: Path, last_step: int | None) -> Ending:
        """`program` is a module with its arguments. It must keep a `Pulse`."""
        launch, command = self._slurm_launch() if self.on_slurm else self._local_launch()
        ranks = launch.ranks_per_node
        threads = max(1, (self.resources.slurm_cpus if self.on_slurm else self._cores) // ranks)
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
        environment |= self.resources.env | launch.as_environment()
        for earlier in self.job.ticket.parent.glob(self.job.file(".*.ranks").name):
            shutil.rmtree(earlier, ignore_errors=True)
        Path(launch.folder).mkdir(parents=True)
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("ab") as sink, output.open(encoding="utf-8", errors="replace") as tail:
            tail.seek(0, os.SEEK_END)
            # In a session of their own, the ranks hear of Ctrl-C from us and can save in peace.
            process = subprocess.Popen(
                self._on_each_node([*command, "-m", *program], launch),
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                env=environment,
                start_new_session=True,
            )
            ending = self._follow(process, launch, tail, last_step)
        shutil.rmtree(launch.folder, ignore_errors=True)
        return ending

    def _new_folder(self) -> str:
        """Not that of an earlier launch, whose processes may outlive it."""
        return str(self.job.file(f".{secrets.token_hex(4)}.ranks"))

    def holds_allocation(self) -> bool:
        """A requeued job keeps its id, so RUNNING alone could be said of its next start."""
        now = slurm.allocation()
        return now.state == "RUNNING" and now.started == self._allocation.started

    def _device(self) -> str:
        return "cpu" if self._cpu_only else "cuda" if self.resources.gpus_per_node else "auto"

    def _torchrun(self, nodes: int, ranks: int, head: str, head_index: int) -> list[str]:
        with socket.socket() as probe:  # a port that is free now, so jobs that share the node do not clash
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        layout = [f"--nnodes={nodes}", f"--nproc-per-node={ranks}", f"--master-addr={head}", f"--master-port={port}"]
        return ["-m", "textkiln.cluster.node", str(head_index), *layout]

    def _local_launch(self) -> tuple[Launch, list[str]]:
        resources = self.resources
        if resources.nodes > 1:
            log.info("Outside Slurm there is one node, not %d. The model will be the same.", resources.nodes)
        ranks = resources.ranks_per_node or resources.gpus_per_node or 1
        if not self._cpu_only:
            gpus = count_gpus()
            if gpus < (resources.gpus_per_node or 0):
                raise UserError(
                    f"Run {self._name} asks for {resources.gpus_per_node} GPUs, and this machine has {gpus}. "
                    "Use `--profile profiles/slurm`, or change resources.gpus_per_node."
                )
            ranks = resources.gpus_per_node or gpus or 1
        launch = Launch(self._new_folder(), 1, ranks, self._device())
        return launch, self._torchrun(1, ranks, "127.0.0.1", 0) if ranks > 1 else []

    def _slurm_launch(self) -> tuple[Launch, list[str]]:
        resources = self.resources
        self._allocation = allocation = slurm.allocation()
        hosts = slurm.host_names(allocation.node_list)
        stop_at = None
        if (left := allocation.seconds_left) is not None:
            stop_at = time.time() + left - (60 * resources.stop_margin if resources.stop_margin else min(300, left / 4))
        log.info("Slurm job %d on %s.", slurm.own_job(), allocation.node_list)
        launch = Launch(self._new_folder(), resources.nodes, resources.slurm_ranks, self._device(), stop_at)
        head = allocation.batch_host if allocation.batch_host in hosts else hosts[0]
        return launch, self._torchrun(resources.nodes, resources.slurm_ranks, head, hosts.index(head))

    def _on_each_node(self, arguments: list[str], launch: Launch) -> list[str]:
        command = [*self.resources.python_command, *arguments]
        if self.resources.setup:
            script = "\n".join(["set -e", f"cd {shlex.quote(str(Path.cwd()))}", *self.resources.setup, 'exec "$@"'])
            command = ["bash", "--login", "-c", script, "setup", *command]
        if not self.on_slurm:
            return command
        layout = [f"--nodes={launch.nodes}", f"--ntasks={launch.nodes}", "--ntasks-per-node=1"]
        cpus = f"--cpus-per-task={self.resources.slurm_cpus}"
        return ["srun", *layout, cpus, "--kill-on-bad-exit=1", "--export=ALL", "--unbuffered", *command]

    def _follow(self, process: subprocess.Popen[bytes], launch: Launch, tail: TextIO, last_step: int | None) -> Ending:
        watch = Watch(launch, 60 * self.resources.stall_timeout, time.monotonic())
        failed_at, verdict = None, None
        with _progress_bar(self._name, last_step) as bar:
            while process.poll() is None and not verdict:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0.25, launch.nodes / 16))
                now = time.monotonic()
                watch.look(now)
                _relay(tail)
                if bar and (beat := watch.beats.get(0)):
                    bar.update(bar.task_ids[0], completed=beat.step, loss=f"loss {beat.loss:.3f}" if beat.loss else "")
                if self.signalled.is_set() and last_step:
                    launch.stop_file.touch()
                elif self.signalled.is_set() and not self.on_slurm:
                    verdict = Ending("stopped")
                if watch.failed and now - (failed_at := failed_at or now) > _LAST_WORDS_SECONDS:
                    break
                verdict = verdict or watch.stall(now)
            watch.look(time.monotonic())
            verdict = verdict or watch.ending(process.poll())
            self._kill(process, watch)
            _relay(tail)
        return verdict

    def _kill(self, process: subprocess.Popen[bytes], watch: Watch) -> None:
        if self.on_slurm:
            process.terminate()  # srun answers by killing the whole step
        else:
            process.kill()
            for beat in watch.beats.values():
                with suppress(ProcessLookupError):
                    if not beat.ending:
                        os.kill(beat.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_LAST_WORDS_SECONDS)
        # An srun that kept calling a dead node would later cancel the step of the same number in the requeued job.
        process.kill()
        process.wait()


def count_gpus() -> int:
    if not shutil.which("nvidia-smi") and not Path("/dev/kfd").exists():
        return 0  # without the seconds that importing torch takes
    import torch

    return torch.cuda.device_count()


@contextmanager
def _progress_bar(name: str, last_step: int | None) -> Iterator[Progress | None]:
    if not last_step or not sys.stderr.isatty():
        yield None
        return
    columns = (
        TextColumn(name),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[loss]}"),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True, soft_wrap=True), refresh_per_second=2) as bar:
        bar.add_task(name, total=last_step, loss="")
        yield bar


def _relay(tail: TextIO) -> None:
    """Pass on what the ranks have printed."""
    if text := tail.read().rstrip("\n"):
        log.info("%s", text)
