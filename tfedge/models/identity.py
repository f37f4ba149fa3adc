"""Identifies a model by its content, without loading it."""

import hashlib
import zipfile
from collections.abc import Iterable
from pathlib import Path

from tfedge.errors import ModelError
from tfedge.utils.files import find_files, open_local_copy
from tfedge.utils.paths import AnyPath

PRETRAINED_MODEL_PATH = Path(__file__).parent.parent / "weights" / "default.keras"
PROBE_WEIGHTS_PATH = PRETRAINED_MODEL_PATH.with_name("large.npz")
ID_DIGITS = 16
EXPORT_ID_FILE = "assets.extra/tfedge_model_id.txt"


def compute_model_id(path: AnyPath) -> str:
    """Hash a `.keras` file's config and weights, excluding its timestamp."""
    try:
        with open_local_copy(path) as file, zipfile.ZipFile(file) as archive:
            return hash_contents(map(archive.read, ("config.json", "model.weights.h5")))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ModelError(f"{path} is not a tfedge .keras model, or is damaged: {error}") from error


def read_checksums(path: Path) -> bytes:
    """Read the CRC-32 of each member of a ZIP archive from its directory, without its content."""
    with zipfile.ZipFile(path) as archive:
        return b"".join(member.CRC.to_bytes(4) for member in archive.infolist())


def read_export_id(version: AnyPath) -> str:
    """Read the id of an export's `version` directory; before format 4, hash its variables."""
    if (version / EXPORT_ID_FILE).exists():
        return (version / EXPORT_ID_FILE).read_bytes().decode(errors="replace").strip()
    return hash_contents(file.read_bytes() for file in find_files(version / "variables"))


def hash_contents(contents: Iterable[bytes]) -> str:
    """Hash a sequence of byte strings to `ID_DIGITS` hexadecimal digits."""
    digests = b"".join(hashlib.sha256(content).digest() for content in contents)
    return hashlib.sha256(digests).hexdigest()[:ID_DIGITS]
