"""How ranks tell their launcher where they are, and how it tells them to stop: through small files."""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

from textkiln.files import write_text

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_VARIABLE = "TEXTKILN_LAUNCH"
_ORPHAN_SECONDS = 120


class Phase(IntEnum):
    """In the order of one step, so that the rank that lags can be told from those that wait for it."""

    STARTING = 0
    LOADING_DATA = 1
    WAITING_FOR_RANKS = 2
    COMPUTING = 3
    REDUCING_GRADIENTS = 4
    SCORING = 5
    SAVING = 6


@dataclass(frozen=True)
class Launch:
    """What the launcher expects of its ranks."""

    folder: str
    nodes: int
    ranks_per_node: int
    device: str
    """cpu, cuda, or auto for a GPU if there is one."""
    stop_at: float | None = None

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def current(cls) -> "Launch | None":
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    @property
    def stop_file(self) -> Path:
        return Path(self.folder, "stop")

    def death_file(self, rank: int) -> Path:
        return Path(self.folder, f"dead-{rank}")

    def beat_file(self, rank: int) -> Path:
        return Path(self.folder, f"rank-{rank}.json")


@dataclass
class Beat:
    rank: int
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    time: float = 0.0
    step: int = 0
    phase: int = Phase.STARTING
    moves: int = 0
    loss: float | None = None
    ending: str | None = None
    """finished, stopped, refused (a UserError) or crashed."""
    message: str = ""

    def __str__(self) -> str:
        activity = Phase(self.phase).name.lower().replace("_", " ")
        return f"rank {self.rank} on {self.host} (step {self.step}, {activity})"


def on_stop_signals(action: Callable[[], Any]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: action())


def when_orphaned(action: Callable[[], Any]) -> None:
    """Wind up when the parent process is killed, and leave if that takes long: no stray writer may remain."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        action()
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Pulse:
    """A rank's side. Without a launch, it only remembers whether a stop was requested."""

    def __init__(self, launch: Launch | None = None) -> None:
        self.launch = launch
        self.beat = Beat(int(os.environ.get("RANK", 0)))
        self.stop_requested = False
        self._writing = threading.Lock()
        if launch:
            threading.Thread(target=self._keep_beating, args=(launch,), daemon=True).start()

    def request_stop(self) -> None:
        self.stop_requested = True

    def at(self, phase: Phase, step: int | None = None) -> None:
        self.beat.phase, self.beat.step = phase, self.beat.step if step is None else step
        self.beat.moves += 1

    def end(self, ending: str, message: str = "") -> None:
        self.beat.message, self.beat.ending = message, ending
        if self.launch:
            self._write(self.launch)

    def _write(self, launch: Launch) -> None:
        with self._writing:
            self.beat.time = time.time()
            try:
                write_text(launch.beat_file(self.beat.rank), json.dumps(asdict(self.beat)), durable=False)
            except OSError:
                # The disk is full. The message must get out some other way.
                print(self.beat.message, end="\n" if self.beat.message else "", flush=True)

    def _keep_beating(self, launch: Launch) -> None:
        interval = max(0.5, launch.nodes * launch.ranks_per_node / 32)  # spare the shared file system
        while not self.beat.ending:
            self._write(launch)
            if launch.stop_file.exists():
                self.request_stop()
            time.sleep(interval)
