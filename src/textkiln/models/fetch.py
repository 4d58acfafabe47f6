"""Copying a pretrained model into the store, so that jobs need no network and a run's start never changes."""

import fnmatch
import logging
import shutil
from pathlib import Path

import huggingface_hub

from textkiln.config.data import at_revision
from textkiln.errors import UserError
from textkiln.files import atomic_folder, digest, file_sha256, local_path, write_record
from textkiln.store import PRETRAINED_RECORD

log = logging.getLogger(__name__)


def _choose(name: str, files: list[str]) -> list[str]:
    weights = fnmatch.filter(files, "model*.safetensors*") or fnmatch.filter(files, "pytorch_model*.bin*")
    if "config.json" not in files or not weights:
        raise UserError(f"init_from: '{name}' is no Transformers model: it lacks config.json or weights.")
    return sorted({*weights, *({"config.json", "generation_config.json"} & set(files))})


def fetch_model(name: str, folder: str) -> None:
    local, revision = local_path(name), None
    if local.exists():
        sources = {file: local / file for file in _choose(name, [path.name for path in local.glob("*")])}
    else:
        sources, revision = _download(name)
    with atomic_folder(Path(folder)) as partial:
        for file, source in sources.items():
            shutil.copyfile(source, partial / file)
        checksums = {file: file_sha256(partial / file) for file in sources}
        write_record(
            partial / PRETRAINED_RECORD, {"digest": digest(checksums), "revision": revision, "sha256": checksums}
        )
    log.info("Fetched %s%s.", name, f" at revision {revision}" if revision else "")


def _download(name: str) -> tuple[dict[str, Path], str]:
    name, revision = at_revision(name)
    try:
        snapshot = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent
        listed = [path.name for path in snapshot.iterdir()] if huggingface_hub.is_offline_mode() else None
        files = _choose(name, listed or huggingface_hub.list_repo_files(name, revision=snapshot.name))
        return {
            file: Path(huggingface_hub.hf_hub_download(name, file, revision=snapshot.name)) for file in files
        }, snapshot.name
    except (OSError, ValueError, huggingface_hub.errors.HfHubHTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"init_from: '{name}' is no run or folder, and the Hugging Face Hub does not give it: {reason}"
        ) from None
