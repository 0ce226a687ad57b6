"""The zip archive after a model's flatbuffer, in which labels and vocabularies travel."""

import io
import zipfile

from nnjax.tflite._format.graph import MAX_BYTES
from nnjax.tflite._format.reader import unpack

_ENTRY, _DIRECTORY, _END = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"


def with_archive_of(old: bytes, new: bytes) -> bytes:
    """An archive's offsets count from the start of the file, so it is written anew."""
    if not _has_archive(old):
        return new
    result = io.BytesIO(new)
    try:
        with zipfile.ZipFile(io.BytesIO(old)) as source, zipfile.ZipFile(result, "a") as target:
            entries, end = source.infolist(), old.rindex(_END)
            if min(len(entries), 0xFFFF) != int.from_bytes(old[end + 10 : end + 12], "little"):
                raise ValueError("its directory lacks an entry")
            if sum(entry.file_size for entry in entries) > MAX_BYTES:
                raise ValueError("it would unpack to over the limit of 2 GiB")
            target.comment = source.comment
            for entry in entries:
                target.writestr(entry, source.read(entry))
    except Exception as error:  # zipfile passes on whatever its decoders raise
        raise ValueError(f"The model's zip archive is damaged ({error!r}).") from None
    return result.getvalue()


def _has_archive(content: bytes) -> bool:
    """Whether the mark of any of its parts stands outside the weights, as in a damaged one too."""
    marks = {mark: content.count(mark) for mark in (_ENTRY, _DIRECTORY, _END) if mark in content}
    buffers = unpack(content).buffers or () if marks else ()
    data = [bytes(buffer.data) for buffer in buffers if buffer.data is not None]
    return any(count > sum(part.count(mark) for part in data) for mark, count in marks.items())
