"""Model folders as people keep them."""

import json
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
    for link in filter(Path.is_symlink, folder.glob("*")):
        blob = folder / link.readlink()
        if blob.parent.name == "blobs" and blob.is_symlink():
            try:
                with tempfile.TemporaryDirectory(dir=blob.parent) as scratch:
                    new = Path(scratch, blob.name)
                    new.hardlink_to(blob.resolve(strict=True))
                    new.replace(blob)
            except OSError as error:
                cure = "download it with HF_HUB_DISABLE_SHARED_BLOBS=1"
                warnings.warn(f"ONNX Runtime may refuse {link.name} ({error}); {cure}", RuntimeWarning, stacklevel=3)
