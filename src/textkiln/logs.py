"""Where messages go."""

import logging
import sys
from contextlib import suppress
from pathlib import Path


class _Terminal(logging.Handler):
    """Looks up stderr each time, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed terminal must not end a job
            print(self.format(record), file=sys.stderr, flush=True)


def start_logging(*files: Path) -> None:
    logger = logging.getLogger("textkiln")
    logger.handlers = [_Terminal(), *(logging.FileHandler(file, encoding="utf-8") for file in files)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
