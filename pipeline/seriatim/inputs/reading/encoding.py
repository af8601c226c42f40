"""Bytes into text."""

from seriatim import storage
from seriatim.errors import InputError
from seriatim.inputs.reading import limits
from seriatim.inputs.reading.failures import reading

# A few accented names cannot tell one 8-bit code page from another, so only the usual one is a candidate.
_USUAL = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def encoding_of(sample: bytes) -> str:
    import chardet

    return chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_USUAL)["encoding"] or "utf-8"


def read_text(location: storage.Location) -> str:
    """The whole of a small text file, such as a valuation file or an XTbML table."""
    with reading(str(location)), storage.open_binary(location) as stream:
        content: bytes = stream.read(limits.SMALL_TEXT_BYTES + 1)
        if len(content) > limits.SMALL_TEXT_BYTES:
            size = f"{limits.SMALL_TEXT_BYTES // 10**6} MB"
            raise InputError(storage.redact(f"{location}: larger than the limit of {size} for such a file"))
        return content.decode(encoding_of(content)).replace("\r\n", "\n").replace("\r", "\n")
