"""Writing files atomically, so that a failed write does not destroy the old file."""

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Writes a file so that `path` holds either the old content or all of the new.

    A symbolic link is followed, and the old file's permissions are kept. A pipe or a device cannot
    be replaced, so it is written to directly.
    """
    write_together({Path(path): content})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Writes several files like `write_atomically`, and replaces none until all are written."""
    temporaries: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            if path.exists() and not path.is_file():
                path.write_bytes(content)
                continue
            temporaries[path] = path.resolve().with_name(f".{secrets.token_hex(8)}.tmp")
            with temporaries[path].open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, temporaries[path])
        for path, temporary in temporaries.items():
            temporary.replace(path.resolve())
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        for temporary in filter(Path.exists, temporaries.values()):
            temporary.unlink()
