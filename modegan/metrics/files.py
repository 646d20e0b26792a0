"""Writes that leave no half-written file, and errors that name their file."""

import contextlib
import os
import pathlib
import uuid
from collections.abc import Iterator
from typing import IO

Path = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Opens a binary file that takes the place of `path` only once it is whole."""
    target = pathlib.Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Names the file in whatever error a decoder raises."""
    try:
        yield
    except Exception as error:
        raise OSError(f"cannot read {path}: {error}") from error
