"""Finds the files of the model that a user names, for `loading`, and tells one version of them from another."""

import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from satura.errors import ModelError, first_line

_CONFIG = "config.json"


@dataclass(frozen=True)
class Source:
    name: str  # on the hub, or a folder's full path
    folder: Path
    revision: str | None  # on the hub

    @property
    def version(self) -> str:
        if self.revision:
            return self.revision
        files = sorted((path.name, path.stat()) for path in self.folder.iterdir() if path.is_file())
        return repr([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files])

    @property
    def format(self) -> str:
        """The smallest format that holds the published weights exactly."""
        try:
            config = json.loads((self.folder / _CONFIG).read_bytes())
            return "bf16" if (config.get("dtype") or config.get("torch_dtype")) == "bfloat16" else "f32"
        except (ValueError, AttributeError) as error:
            raise ModelError(f"{self.folder / _CONFIG} is not a model's configuration: {error}") from error


def find(model: str) -> Source:
    """A folder, or else the revision that Hugging Face's cache has of a name. The hub is asked only if it has none."""
    if model and Path(model).is_dir():
        if not Path(model, _CONFIG).is_file():
            raise ModelError(f"the folder {model} holds no model: it has no {_CONFIG}")
        return Source(str(Path(model).resolve()), Path(model).resolve(), None)
    missing = f"model {model!r} was not found: it is no folder"
    try:
        cached = try_to_load_from_cache(model, _CONFIG)
        folder = Path(cached if isinstance(cached, str) else hf_hub_download(model, _CONFIG)).parent
    except HFValidationError as error:
        raise ModelError(f"{missing}, and no Hugging Face name") from error
    except Exception as error:  # The hub's client passes on the errors of its HTTP library too.
        raise ModelError(f"{missing}, and Hugging Face says: {first_line(error)}") from error
    return Source(model, folder, folder.name)
