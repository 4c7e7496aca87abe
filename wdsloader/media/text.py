"""Reads text, and values stored as JSON, MessagePack or CBOR."""

import codecs
import json
import re
from typing import Any

from wdsloader.errors import SampleFault
from wdsloader.limits import MAX_TEXT_BYTES
from wdsloader.media.compressed import GZIP_MAGIC, check_length, gunzipped, type_of
from wdsloader.media.formats import Data

BINARY_VALUE_EXTENSIONS = frozenset({"mp", "msgpack", "cbor"})
_TEXT_EXTENSIONS = frozenset({"txt", "text", "caption", "prompt", "transcript", "cls", "json"})
_CONTROL = re.compile(rb"[\0-\x07\x0e-\x19]")  # bytes that no editor or terminal leaves in text


def is_text(extension: str, head: bytes, length: int) -> bool:
    """Whether a member is meant as text. It may still be in the wrong encoding."""
    if extension in _TEXT_EXTENSIONS:
        return True
    try:
        codecs.utf_8_decode(head, "strict", len(head) < 4096)  # a longer one is cut anywhere
    except UnicodeDecodeError:
        return False
    return length <= MAX_TEXT_BYTES and not _CONTROL.search(head)


def decode_text(data: Data, suffix: str = "txt") -> str:
    """UTF-8 with or without a byte-order mark, cleaned."""
    if len(data) > MAX_TEXT_BYTES or data[:3] == GZIP_MAGIC:
        data = _unpacked(data)
    try:
        text = str(data, "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise _not_utf8(f"{error.reason} at byte {error.start}", suffix) from None
    if "\0" in text:  # ASCII saved as UTF-16 is valid UTF-8, and would pass as a garbled prompt
        raise _not_utf8("it holds NUL bytes", suffix)
    return clean_text(text)


def clean_text(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def decode_json(data: Data, suffix: str = "json") -> Any:
    """The value in a member of the kind "json". Its suffix tells the encoding."""
    extension = type_of(suffix)
    if extension in BINARY_VALUE_EXTENSIONS or extension == "msg":
        return _decode_binary_value(bytes(_unpacked(data)), extension)
    try:
        return json.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise SampleFault(f"is not valid JSON: {error}") from None


def _decode_binary_value(data: bytes, extension: str) -> Any:
    if extension == "cbor":
        import cbor2

        try:
            return cbor2.loads(data)
        except (cbor2.CBORError, ValueError, TypeError, RecursionError) as error:
            raise SampleFault(f"is not valid CBOR: {error}") from None
    import msgpack

    try:
        return msgpack.unpackb(data, strict_map_key=False)
    except (ValueError, TypeError) as error:
        raise SampleFault(f"is not valid MessagePack: {error!r}") from None


def _unpacked(data: Data) -> Data:
    check_length(len(data), MAX_TEXT_BYTES)
    return gunzipped(data, MAX_TEXT_BYTES)


def _not_utf8(reason: str, suffix: str) -> SampleFault:
    if type_of(suffix) not in _TEXT_EXTENSIONS:  # An old index may call any member text.
        reason += "; if it is no text, run `wdsloader index` on its folder"
    return SampleFault(f"is not UTF-8: {reason}")
