"""Stores and fetches compiled models for `loading`: a zip file of weights for each model, format and device, and
beside it one for each plan."""

import contextlib
import io
import shutil
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from satura.llm.compiled import Phase, Task, Weights
from satura.llm.formats import Encoded, Stored
from satura.llm.text import Language
from satura.runtime.files import replacing
from satura.runtime.memory import ALIGNMENT, aligned
from satura.search.cache import store
from satura.search.cache.keys import digest

_CHUNK = 1 << 18  # bytes. A chunk stays in the processor's cache between its checksum and its copy.
_DAMAGE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, msgspec.MsgspecError)


@dataclass(frozen=True)
class Label:
    """What a file was compiled from and for."""

    model: str
    format: str
    device: str
    hardware: str
    sizes: tuple[int, int] | None  # of the prompt and of the cache, in the files of releases that held plans too
    # A file that differs in what follows is out of date, and is replaced.
    version: str  # a digest of the model's revision or files, and of the compiler
    budget: float

    @property
    def path(self) -> Path:
        return _folder() / f"{digest(repr(replace(self, version='', budget=0)))}.zip"

    def path_of(self, task: Task) -> Path:
        return self.path.with_suffix(f".{digest(repr(task))[:12]}.plan")


def _folder() -> Path:
    return store.location().parent / "compiled-models"


def fetch_weights(wanted: Label) -> Weights | None:
    with _reading(wanted.path), zipfile.ZipFile(wanted.path) as file:
        if replace(_label(file), budget=wanted.budget) == wanted:
            return _weights(file)
    return None


def fetch_phase(wanted: Label, task: Task) -> Phase | None:
    """The plan for this task, if it has been searched for at least as long."""
    with _reading(wanted.path_of(task)), zipfile.ZipFile(wanted.path_of(task)) as file:
        if replace(label := _label(file), budget=wanted.budget) == wanted and label.budget >= wanted.budget:
            return msgspec.msgpack.decode(file.read("phase"), type=Phase)
    return None


def fetch_language(wanted: Label) -> Language | None:
    """The tokenizer, chat template and settings, from any cached file of this version of the model."""
    for path in _folder().glob("*.zip"):
        with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(path) as file:
            if (label := _label(file)).model == wanted.model and label.version == wanted.version:
                return msgspec.msgpack.decode(file.read("language"), type=Language)
    return None


def keep_weights(label: Label, language: Language, encoded: Callable[[], Encoded]) -> Weights:
    """Each weight goes to the file as it is encoded, so the model is never in memory both published and packed."""
    with _warning_if_unkept(), _draft(label.path) as draft:
        _write_weights(draft, label, language, encoded())
        with zipfile.ZipFile(draft) as file:
            return _weights(file)
    _write_weights(memory := io.BytesIO(), label, language, encoded())
    return _weights(zipfile.ZipFile(memory))


def keep_phase(label: Label, task: Task, phase: Phase) -> None:
    with _warning_if_unkept(), _draft(label.path_of(task)) as draft, zipfile.ZipFile(draft, "w") as file:
        file.writestr("label", msgspec.json.encode(label))
        file.writestr("phase", msgspec.msgpack.encode(phase))


def _write_weights(target: Path | IO[bytes], label: Label, language: Language, encoded: Encoded) -> None:
    table, size = dict[str, Stored](), 0
    with zipfile.ZipFile(target, "w") as file:
        file.writestr("label", msgspec.json.encode(label))
        file.writestr("language", msgspec.msgpack.encode(language))
        with file.open("weights", "w", force_zip64=True) as stream:
            for weights, arrays in encoded:
                parts = []
                for part, array in zip(next(iter(weights.values())).parts, arrays, strict=True):
                    parts.append(replace(part, start=size))
                    size += stream.write(array.reshape(-1).view(np.uint8).data)
                    size += stream.write(bytes(-size % ALIGNMENT))
                table |= {name: replace(stored, parts=tuple(parts)) for name, stored in weights.items()}
        file.writestr("table", msgspec.msgpack.encode(table))


def _weights(file: zipfile.ZipFile) -> Weights:
    file.read("language")  # This checks its CRC, so that damage there has the file replaced too.
    table = msgspec.msgpack.decode(file.read("table"), type=dict[str, Stored])
    data = aligned(file.getinfo("weights").file_size)
    with file.open("weights") as stream:
        for start in range(0, data.size, _CHUNK):
            data.data[start : start + _CHUNK] = stream.read(_CHUNK)
    return Weights(table, data)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except _DAMAGE as error:
        warnings.warn(f"{path} is damaged ({error}), so the model is compiled again", stacklevel=2)


@contextlib.contextmanager
def _warning_if_unkept() -> Iterator[None]:
    """A failure to write only costs time."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"the compiled model cannot be kept ({error}); set SATURA_CACHE", stacklevel=2)


def _draft(path: Path) -> contextlib.AbstractContextManager[Path]:
    _folder().mkdir(parents=True, exist_ok=True)
    return replacing(path)


def listing() -> list[dict[str, Any]]:
    found = []
    for path in sorted(_folder().glob("*.zip")):
        with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(path) as file:
            size = sum(each.stat().st_size for each in _folder().glob(f"{path.stem}.*"))
            found.append(msgspec.to_builtins(_label(file)) | {"bytes": size})
    return sorted(found, key=lambda entry: (entry["model"], entry["format"], entry["device"]))


def clear() -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(_folder())


def _label(file: zipfile.ZipFile) -> Label:
    return msgspec.json.decode(file.read("label"), type=Label)
