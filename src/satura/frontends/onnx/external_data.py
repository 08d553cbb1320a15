"""Resolves the location of a tensor's external data to a file, for `model.py`.

It refuses files outside the model's folders, so that a model cannot read just any file as its weights.
"""

import re
from pathlib import Path

# Hugging Face's cache has a link at `<cache>/<repository>/snapshots/<revision>/<name>` for each file. It leads to
# `<cache>/<repository>/blobs/<hash>`, which for a large file may be another link, into a store that all repositories
# share: `<cache>/blobs/<first two digits>/<hash>`. So a model and its data may really be in different folders.
_STORE_MARKER = ".huggingface-shared-blobs"
_STORE_ENTRY = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{62}")


def locate(model: Path, location: str) -> Path:
    """The real path of the data that the file `model` calls `location`. It raises ValueError if that is refused."""
    names = _link_chain(model.parent / location)
    data, folders = names[-1], _folders(model)
    if not any(data.is_relative_to(folder) for folder in folders) and not _is_shared_with(folders, names):
        raise ValueError(f"it leaves the model's folder, for {data}")
    if not data.is_file():
        raise ValueError(f"there is no file {data}")
    return data


def _link_chain(path: Path) -> list[Path]:
    """Each link on the way from `path` to its file, and then the file. None of them has a link among its folders."""
    names: list[Path] = []
    while (path := path.parent.resolve() / path.name).is_symlink():
        if path in names:
            raise ValueError(f"the link {path} leads to itself")
        names.append(path)
        path = path.parent / path.readlink()
    return [*names, path.resolve()]


def _folders(model: Path) -> set[Path]:
    """The folders that count as the model's own. No part of a shared store does, since it holds other models too."""
    first, *others = _link_chain(model)
    folders = {first.parent, *(name.parent for name in others if not _store_of(name))}
    snapshots = {x for folder in folders for x in folder.parents if x.name == "snapshots" and "--" in x.parent.name}
    return folders | {x.with_name("blobs") for x in snapshots}


def _is_shared_with(folders: set[Path], names: list[Path]) -> bool:
    """Whether `names` ends with a blob of the model's repository, and the entry for it in the same cache's store."""
    if len(names) < 2:
        return False
    blobs = names[-2].parent
    return blobs in folders and blobs.name == "blobs" and _store_of(names[-1]) == blobs.parent.parent / "blobs"


def _store_of(path: Path) -> Path | None:
    store = path.parent.parent
    is_entry = _STORE_ENTRY.fullmatch(f"{path.parent.name}/{path.name}") and (store / _STORE_MARKER).is_file()
    return store if is_entry else None
