"""Stores and fetches compiled models for `loading`: one zip file for each model, format and device."""

import contextlib
import shutil
import warnings
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from satura.llm.compiled import Compiled, Contents
from satura.llm.text import Language
from satura.runtime.files import replacing
from satura.runtime.memory import aligned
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
    sizes: tuple[int, int] | None  # of the prompt and of the cache, if the plans serve only those
    # A file that differs in what follows is out of date, and is replaced.
    version: str  # a digest of the model's revision or files, and of the compiler
    budget: float

    @property
    def path(self) -> Path:
        return _folder() / f"{digest(repr(replace(self, version='', budget=0)))}.zip"


def _folder() -> Path:
    return store.location().parent / "compiled-models"


def fetch(wanted: Label) -> Compiled | None:
    """The model with this label, if it has been searched for at least as long."""
    try:
        with zipfile.ZipFile(wanted.path) as file:
            label = _label(file)
            if replace(label, budget=wanted.budget) != wanted or label.budget < wanted.budget:
                return None
            file.read("language")  # This checks its CRC, so that damage there has the file replaced too.
            contents = msgspec.msgpack.decode(file.read("contents"), type=Contents)
            weights = aligned(file.getinfo("weights").file_size)
            with file.open("weights") as stream:
                for start in range(0, weights.size, _CHUNK):
                    weights.data[start : start + _CHUNK] = stream.read(_CHUNK)
        return Compiled(contents, weights)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except _DAMAGE as error:
        warnings.warn(f"{wanted.path} is damaged ({error}), so the model is compiled again", stacklevel=2)
        return None


def fetch_language(wanted: Label) -> Language | None:
    """The tokenizer, chat template and settings, from any cached file of this version of the model."""
    for path in _folder().glob("*.zip"):
        with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(path) as file:
            if (label := _label(file)).model == wanted.model and label.version == wanted.version:
                return msgspec.msgpack.decode(file.read("language"), type=Language)
    return None


def keep(label: Label, language: Language, model: Compiled) -> None:
    """Replace the model's file atomically. A failure only costs time, so it is a warning."""
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        with replacing(label.path) as draft, zipfile.ZipFile(draft, "w") as file:
            file.writestr("label", msgspec.json.encode(label))
            file.writestr("language", msgspec.msgpack.encode(language))
            file.writestr("contents", msgspec.msgpack.encode(model.contents))
            file.writestr("weights", model.weights.data)
    except OSError as error:
        warnings.warn(f"the compiled model cannot be kept ({error}); set SATURA_CACHE", stacklevel=2)


def listing() -> list[dict[str, Any]]:
    found = []
    for path in sorted(_folder().glob("*.zip")):
        with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(path) as file:
            found.append(msgspec.to_builtins(_label(file)) | {"bytes": path.stat().st_size})
    return sorted(found, key=lambda entry: (entry["model"], entry["format"], entry["device"]))


def clear() -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(_folder())


def _label(file: zipfile.ZipFile) -> Label:
    return msgspec.json.decode(file.read("label"), type=Label)
