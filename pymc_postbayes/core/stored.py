"""Files that every later release can open: plain arrays and JSON in one ``.npz`` archive."""

import json
import os
import uuid
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pymc_postbayes.version import __version__

type PathLike = str | os.PathLike[str]

_HEADER = "__header__"


@dataclass(frozen=True, eq=False)
class Stored:
    version: int
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]


def save(
    path: PathLike, kind: str, version: int, metadata: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    """Write to exactly `path`. A write that fails leaves an earlier file there intact."""
    header = {"kind": kind, "version": version, "written_by": __version__, "metadata": metadata}
    target = Path(path)
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **{_HEADER: json.dumps(header)}, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: PathLike, kind: str, newest: int) -> Stored:
    """Read a file of this `kind`, in any format version up to `newest`."""
    with Path(path).open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
            header = json.loads(arrays.pop(_HEADER).item())
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError):
            raise ValueError(f"{path} is damaged, or is not a stored {kind}.") from None
    if header["kind"] != kind:
        raise ValueError(f"{path} holds a {header['kind']}, not a {kind}.")
    if header["version"] > newest:
        raise ValueError(
            f"{path} has format {header['version']}, from pymc_postbayes {header['written_by']}. "
            f"This release reads formats up to {newest}: upgrade it."
        )
    return Stored(header["version"], header["metadata"], arrays)
