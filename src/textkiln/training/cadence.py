"""When a trainer logs, saves and stops. It also serves fairseq's ranks, so it needs only the standard library."""

import time
from typing import Any

from textkiln.cluster.pulse import Pulse


def is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


class Cadence:
    def __init__(self, settings: dict[str, Any], until: int, pulse: Pulse) -> None:
        """`settings` are a run's, and `until` is this launch's last step."""
        self._settings, self._saving, self._until, self._pulse = settings, settings["checkpoint"], until, pulse

    def wishes(self, saved_at: float, seconds_for_step_and_save: float) -> list[bool]:
        """Whether this rank's clock or signals ask to stop, and to save. Ranks may differ, and must agree first."""
        launch, minutes = self._pulse.launch, self._saving["every_minutes"]
        out_of_time = bool(launch and launch.stop_at and time.time() + seconds_for_step_and_save > launch.stop_at)
        return [self._pulse.stop_requested or out_of_time, bool(minutes) and time.monotonic() - saved_at > 60 * minutes]

    def logs(self, step: int) -> bool:
        return step >= self._until or is_multiple(step, self._settings["log_every_steps"])

    def keeps(self, step: int) -> bool:
        """Whether its checkpoint is never pruned."""
        is_exported = step >= self._until or step in self._settings["milestones"]
        return is_exported or is_multiple(step, self._saving["keep_every_steps"])

    def saves(self, step: int, best: dict[str, Any] | None) -> bool:
        return self.keeps(step) or step == (best or {}).get("step") or is_multiple(step, self._saving["every_steps"])
