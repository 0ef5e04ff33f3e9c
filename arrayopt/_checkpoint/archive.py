"""The `.npz` file: written atomically, and read without trusting what it claims."""

import contextlib
import glob
import io
import json
import math
import os
import shutil
import time
import uuid
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from .._arrays.types import cached

type File = str | os.PathLike[str] | IO[bytes]
type Arrays = dict[str, np.ndarray[Any, Any]]

_HEADER = "header"
_BEST_DEFLATION = 1032
_PIECE = 1 << 18
_PAUSES = (0.01, 0.04, 0.15, 0.3, 0)
"""Seconds to wait for a reader, after each attempt to replace a file."""
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, OSError),
    *(ValueError, TypeError, SyntaxError, TokenError, OverflowError),
)


def describe(file: File) -> str:
    return repr(os.fspath(file)) if isinstance(file, str | os.PathLike) else "the file"


def write(file: File, header: Any, arrays: Arrays) -> None:
    members: dict[str, Any] = {
        _HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8),
        **arrays,
    }
    if not isinstance(file, str | os.PathLike):
        return np.savez(file, **members)
    target = replaceable(file)
    prefix = f".{target.name[:100]}."
    for left in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 32}.tmp"):
        with contextlib.suppress(OSError):  # a killed save has left it
            left.unlink()
    while not _replace(target, target.with_name(f"{prefix}{uuid.uuid4().hex}.tmp"), members):
        pass


def replaceable(file: str | os.PathLike[str]) -> Path:
    """The file that a save will replace. A link keeps pointing at it."""
    if os.path.exists(file) and not os.path.isfile(file):
        raise ValueError(
            f"{describe(file)} is not a regular file, so a checkpoint must not replace it; to "
            "write to a pipe or a device, pass it as an open file"
        )
    return Path(file).resolve()


def _replace(target: Path, draft: Path, members: dict[str, Any]) -> bool:
    """Return False if another save, which cannot tell a live draft from a dead one, removed it."""
    stream = draft.open("xb")
    try:
        with stream:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            np.savez(stream, **members)
            stream.flush()
            os.fsync(stream.fileno())
        put_in_place(draft, target)
    except FileNotFoundError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def put_in_place(new: Path, target: Path) -> None:
    """Windows cannot replace a file that is open. If its reader stays, keep `new` beside it."""
    pending = _pending(target)
    for pause in _PAUSES:
        try:
            new.replace(target)
        except PermissionError:
            time.sleep(pause)
        else:
            with contextlib.suppress(OSError):
                pending.unlink()
            return
    new.replace(pending)
    raise PermissionError(
        f"{describe(target)} is open in another program or is protected, so the new checkpoint "
        f"is in {describe(pending)}"
    )


def adopt_pending(target: Path) -> None:
    """Finish a save that a reader held up, unless the target was deleted or rewritten since."""
    with contextlib.suppress(OSError):  # there is none, or the reader is still there
        if (pending := _pending(target)).stat().st_mtime_ns >= target.stat().st_mtime_ns:
            pending.replace(target)


def _pending(target: Path) -> Path:
    return target.with_name(f"{target.name}.arrayopt-new")


@cached
def _parsed_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream := io.BytesIO(header)) != (1, 0):
        raise ValueError("an array has an unknown version")
    return np.lib.format.read_array_header_1_0(stream)


def read(file: File) -> tuple[Any, Arrays]:
    """Return the header, or None if there is none, and the arrays."""
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            return _read(stream, describe(file))
    return _read(file, describe(file))


def _read(stream: IO[bytes], name: str) -> tuple[Any, Arrays]:
    size = stream.seek(0, os.SEEK_END)
    try:
        with zipfile.ZipFile(stream) as members:
            if f"{_HEADER}.npy" not in members.namelist():
                return None, {}
            if sum(member.compress_size for member in members.infolist()) > size:
                raise ValueError("it claims more data than it holds")
            arrays = {
                member.filename.removesuffix(".npy"): _array(members, member)
                for member in members.infolist()
            }
        return json.loads(arrays.pop(_HEADER).tobytes()), arrays
    except _DAMAGE as error:
        raise ValueError(f"{name} is damaged, or is not an arrayopt checkpoint: {error}") from None


def _array(members: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray[Any, Any]:
    """NumPy allocates what a header claims before it reads, so check the claim first."""
    name, stored = member.filename, member.compress_type == zipfile.ZIP_STORED
    if member.file_size > member.compress_size * (1 if stored else _BEST_DEFLATION):
        raise ValueError(f"{name} claims more data than it holds")
    with members.open(member) as stream:
        start = stream.read(np.lib.format.MAGIC_LEN + 2)  # it ends with the length of the rest
        header = start + stream.read(int.from_bytes(start[-2:], "little"))
        shape, fortran, dtype = _parsed_header(header)
        if dtype.kind not in "biufc":
            raise ValueError(f"{name} does not hold numbers")
        claimed, held = math.prod(shape) * dtype.itemsize, member.file_size - len(header)
        if claimed != held:
            raise ValueError(f"{name} claims {claimed} bytes of data, but holds {held}")
        data = np.empty(held, np.uint8)
        for first in range(0, held, _PIECE):  # a short read does not fit, and so raises
            data.data[first : first + _PIECE] = stream.read(_PIECE)
        if stream.read(1):  # reaching the end is what tests the checksum
            raise ValueError(f"{name} holds more than it claims")
    return data.view(dtype).reshape(shape, order="F" if fortran else "C")
