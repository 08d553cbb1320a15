"""Finds the files of the model that a user names, for `loading`, and tells one version of them from another."""

import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from satura.errors import ModelError, first_line

_CONFIG = "config.json"
_GGUF = b"GGUF"  # Such a file starts so.
_EXACT = {"bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class Source:
    name: str  # on the hub, or the full path of a folder or a file
    folder: Path
    revision: str | None  # on the hub
    file: Path | None = None  # a GGUF file in the folder, which is all of the model

    @property
    def location(self) -> str:
        """As transformers takes it."""
        return str(self.folder) if self.file else self.name

    @property
    def version(self) -> str:
        if self.revision:
            return self.revision
        paths = [self.file] if self.file else self.folder.iterdir()
        files = sorted((path.name, path.stat()) for path in paths if path.is_file())
        return repr([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files])

    @property
    def format(self) -> str:
        """The smallest format that holds the published weights exactly."""
        if self.file:
            return "gguf"
        try:
            config = json.loads((self.folder / _CONFIG).read_bytes())
            return _EXACT.get(str(config.get("dtype") or config.get("torch_dtype")), "f32")
        except (ValueError, AttributeError) as error:
            raise ModelError(f"{self.folder / _CONFIG} is not a model's configuration: {error}") from error


def find(model: str) -> Source:
    """A folder, a GGUF file, or what Hugging Face's cache has of a name. The hub is asked only if that has nothing."""
    path = Path(model)
    if model and path.is_dir():
        if (path / _CONFIG).is_file():
            return Source(str(path.resolve()), path.resolve(), None)
        if len(files := sorted(path.glob("*.gguf"))) != 1:
            choice = f"; name one of its GGUF files, such as {files[0]}" if files else ""
            raise ModelError(f"the folder {model} holds no model: it has no {_CONFIG}{choice}")
        path = files[0]
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_GGUF)) != _GGUF:
                raise ModelError(f"{path} is no GGUF file; for a model of transformers, name its folder")
        path = path.absolute()
        return Source(str(path), path.parent, None, path)
    missing = f"model {model!r} was not found: it is no folder or file"
    is_file = model.endswith(".gguf") and model.count("/") >= 2 and not path.is_absolute()
    *owner, name = model.split("/", 2) if is_file else (model, _CONFIG)
    try:
        cached = try_to_load_from_cache("/".join(owner), name)
        path = Path(cached if isinstance(cached, str) else hf_hub_download("/".join(owner), name))
    except HFValidationError as error:
        raise ModelError(f"{missing}, and no Hugging Face name") from error
    except Exception as error:  # The hub's client passes on the errors of its HTTP library too.
        raise ModelError(f"{missing}, and Hugging Face says: {first_line(error)}") from error
    return Source(model, path.parent, path.parents[name.count("/")].name, path if is_file else None)
