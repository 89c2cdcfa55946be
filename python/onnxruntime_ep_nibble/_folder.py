"""Model folders as people keep them."""

import json
import os
import tempfile
import warnings
from pathlib import Path

from ._library import NibbleError


def model_file(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; give an ONNX file or an onnxruntime-genai model folder")
    if not path.is_dir():
        return path
    config = path / "genai_config.json"
    if not config.exists():
        raise FileNotFoundError(f"{config} is missing; give the ONNX file itself")
    try:
        return path / str(json.loads(config.read_bytes())["model"]["decoder"]["filename"])
    except (ValueError, LookupError, TypeError) as error:
        raise NibbleError(f"{config} does not give model.decoder.filename: {error!r}") from None


def unshare_blobs(folder: Path) -> None:
    """Makes a snapshot in Hugging Face's cache loadable. Nothing outside such a cache changes.

    Their client may leave a blob as a symbolic link into a store that repositories share. ONNX Runtime refuses weights
    that resolve to another folder than their graph, so such a blob becomes a hard link to its file.
    """
    folder = _real(folder)
    snapshots = next((above for above in folder.parents if above.name == "snapshots"), None)
    if snapshots is None:
        return
    blobs = _real(snapshots.with_name("blobs"))
    for link in filter(Path.is_symlink, folder.rglob("*")):
        blob = link.parent / link.readlink()
        if _real(blob.parent) == blobs and blob.is_symlink():
            try:
                with tempfile.TemporaryDirectory(dir=blobs) as scratch:
                    new = Path(scratch, blob.name)
                    new.hardlink_to(os.path.realpath(blob, strict=True))
                    new.replace(blob)
            except OSError as error:
                if blob.is_symlink():  # or else another process has mended it
                    cure = "download it with HF_HUB_DISABLE_SHARED_BLOBS=1"
                    warnings.warn(f"ONNX Runtime may refuse {link} ({error}); {cure}", RuntimeWarning, stacklevel=3)


def _real(path: Path) -> Path:
    """Unlike `Path.resolve` before Python 3.13, this does not fail on a loop of links."""
    return Path(os.path.realpath(path))
