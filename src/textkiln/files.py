"""Digests, and writes that appear whole or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from textkiln.errors import UserError

FORMAT_VERSION = 1
PARTIAL = ".partial-"


def expanded(name: str) -> str:
    """As a shell would read it, with `~` and variables. What is not known stays as it is."""
    return os.path.expandvars(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)


def local_path(name: str) -> Path:
    return Path(expanded(name))


def digest(value: Any) -> str:
    """A short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_sha256(path: Path) -> str:
    checksum = hashlib.sha256()  # fairseq's Python has no hashlib.file_digest
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum.update(block)
    return checksum.hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """A fresh hidden name beside `path`, so on the same file system."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{path.suffix}")


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    partial = partial_path(path)
    try:
        yield partial
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `path` if the block succeeds. A finished folder is never replaced."""
    partial = partial_path(path)
    partial.mkdir()
    try:
        yield partial
        for file in [*partial.rglob("*"), partial]:
            sync(file)
        try:
            partial.rename(path)
        except OSError:
            if not path.is_dir():  # otherwise another job finished the same work first
                raise
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with atomic_file(path, durable) as partial:
        partial.write_text(text, encoding="utf-8")


def write_record(path: Path, record: dict[str, Any], durable: bool = True) -> None:
    """Store a JSON object, with the version of the format."""
    write_text(path, json.dumps({"format": FORMAT_VERSION, **record}, indent=1, ensure_ascii=False) + "\n", durable)


def read_record(path: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(path.read_bytes())
    if (version := record.pop("format")) > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, from a newer textkiln. Upgrade textkiln to open it.")
    return record


def points_to(link: Path, target: Path) -> bool:
    return link.is_symlink() and str(link.readlink()) == os.path.relpath(target, link.parent)


def set_link(link: Path, target: Path) -> None:
    """Point a link at `target`. It is relative, so the project folder can move."""
    if link.exists() and not link.is_symlink():
        raise UserError(f"{link} should be a link into the store, but is a real file or folder. Move it away.")
    partial = partial_path(link)
    partial.symlink_to(os.path.relpath(target, link.parent))
    partial.replace(link)
