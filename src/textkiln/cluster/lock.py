"""The lock that gives a run one writer. The kernel releases it however its holder dies."""

import errno
import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from textkiln.store import RunFolder

log = logging.getLogger(__name__)


class Locked(Exception):
    pass


@contextmanager
def writer_lock(folder: RunFolder) -> Iterator[None]:
    """A POSIX lock: it works over NFS, and forked loader workers do not inherit it."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.lock.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise Locked(f"Another process is training in {folder.path}.") from None
            log.warning("This file system has no locks (%s). Only Slurm's queue guards against a second writer.", error)
        yield
