"""The zip archive that may follow a model's flatbuffer, and holds labels and vocabularies."""

import io
import zipfile

from nnjax.tflite._format.graph import MAX_BYTES
from nnjax.tflite._format.reader import unpack

# The magic numbers that start a zip file's entries, directory records and end record.
_ENTRY, _DIRECTORY, _END = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"


def with_archive_of(old: bytes, new: bytes) -> bytes:
    """Returns the file `new`, followed by the archive of the file `old` if that has one.

    An archive's offsets count from the start of the file, so it is rewritten entry by entry.
    """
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
    """Returns whether any of zip's magic numbers occurs outside the model's buffers.

    Weights may contain those bytes by chance. Any one number counts, so that a damaged archive is
    found too.
    """
    marks = {mark: content.count(mark) for mark in (_ENTRY, _DIRECTORY, _END) if mark in content}
    buffers = unpack(content).buffers or () if marks else ()
    data = [bytes(buffer.data) for buffer in buffers if buffer.data is not None]
    return any(count > sum(part.count(mark) for part in data) for mark, count in marks.items())
