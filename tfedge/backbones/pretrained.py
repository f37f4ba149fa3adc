"""Loads pretrained backbone weights from a safetensors file or the Hugging Face hub."""

from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tfedge.errors import ModelError
from tfedge.utils.files import open_local_copy
from tfedge.utils.paths import PathLike, parse_path


def load_pretrained_weights(source: PathLike, *layers: Any) -> None:
    """Assign a backbone's `layers` from `source`: a .safetensors file or a hub NAME[@COMMIT]."""
    path = parse_path(source if str(source).endswith(".safetensors") else _download_file(source))
    try:
        with open_local_copy(path) as local_path:
            tensors = {name: np.float32(array) for name, array in load_file(local_path).items()}
        for layer in layers:
            layer.assign_published(tensors)
    except KeyError as error:
        raise ModelError(f"{source} does not match this backbone: it lacks {error}") from error
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged or truncated: delete and download it again") from error
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot load backbone weights from {source}: {error}") from error


def _download_file(name: PathLike) -> str:
    repository, _, revision = str(name).partition("@")
    try:
        return hf_hub_download(repository, "model.safetensors", revision=revision or None)
    except Exception as error:  # Its HTTP errors have no common class, and very long messages.
        message = f"cannot download {name} from the Hugging Face hub ({type(error).__name__})"
        raise ModelError(f"{message}; retry, or pass a .safetensors file") from None
