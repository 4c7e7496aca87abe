"""Turns the value of one cell into the content of members: files, text or JSON."""

import base64
import io
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shard_tools.build.roles.names import FILE_KINDS, PICTURES, extension_of, file_kind
from shard_tools.build.row_draft import Content, FileName
from shard_tools.build.selectors import is_blank, unpack
from shard_tools.build.signatures import unsigned
from shard_tools.tables.column_kinds import Duration
from wdsloader.errors import SampleFault
from wdsloader.media.text import clean_text, decode_text

# A data URL, or how JPEG, PNG, WebP, GIF and MP4 files start.
BASE64 = re.compile(r"data:[\w/.+-]*;base64,|(?=/9j/|iVBORw0KGgo|UklGR|R0lGOD|AAAA.GZ0eX)")
_NAME_OF_A_FILE = re.compile(r"(?:\S+|[^\n]{1,250}[/\\][^\n]*\w)\.[A-Za-z][A-Za-z0-9]{0,11}")
_CAPTION_FILE = re.compile(r"(?:\S+|[^\n]{1,250}[/\\][^\n]*\w)\.(?:txt|caption)")


class File(NamedTuple):
    """A member's content. The cells of a folder's rows, and of a tar's, are of this type."""

    content: Content
    path: str | None = None  # what embedded bytes were called


def plain(value: Any) -> Any:
    """A number of NumPy's or torch's as one of Python's."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def is_array(value: Any) -> bool:
    """An array, a torch tensor, or a `Clip` of `wl.read`; or a list of them."""
    value = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(value, np.ndarray) or hasattr(getattr(value, "pixels", value), "detach")


def is_file(value: Any) -> bool:
    """Whether a field's cell is a file, or a list of files, and not text or a value."""
    if isinstance(value, File):
        return True
    if isinstance(value, list | tuple):
        return is_file(next((item for item in value if not is_blank(item)), None))
    if isinstance(value, str):
        text = value.strip()
        if "://" in text:
            return extension_of(text) in FILE_KINDS
        return bool(file_kind(text) or _NAME_OF_A_FILE.fullmatch(text) or BASE64.match(text))
    if isinstance(value, Mapping):
        return "bytes" in value
    return is_array(value) or isinstance(value, bytes | os.PathLike) or hasattr(value, "getbands")


def as_list(value: Any) -> Any:
    """The list that pandas or NumPy wrote into a CSV's cell; else the value itself."""
    if isinstance(value, str) and value[:2] in ("['", '["', "[]"):
        return unpack(value)
    return value


def files(value: Any, role: str) -> list[File]:
    """The files in a cell: paths, bytes, base64, `{bytes, path}`, images or arrays, or a list."""
    return [file for file in leading_places(value, role) if file]


def leading_places(value: Any, role: str) -> Sequence[File | None]:
    """As `places`, where the first has a role that no other can play."""
    if (found := places(value, role)) and not found[0] and any(found):
        raise SampleFault(f"{role} has an empty first entry")
    return found


def places(value: Any, role: str) -> Sequence[File | None]:
    """As `files`, with None for an empty cell or entry, so that no file moves up into its place."""
    if isinstance(value, File):
        return [value]
    if isinstance(value, str):
        return _files_in_text(text, role) if (text := value.strip()) else [None]
    if is_blank(value):
        return [] if isinstance(value, list) else [None]
    if isinstance(value, bytes | bytearray | memoryview):
        return [File(bytes(value))]
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):
        found = files(value.get("bytes") or value.get("path"), role)
        path = str(value.get("path") or "") or None
        return [file._replace(path=path) for file in found] or [None]
    if isinstance(value, list | tuple):
        return [file for item in value for file in places(item, role)]
    if isinstance(value, os.PathLike):
        return [File(FileName(os.fspath(value)))]
    return [File(_encode(value, role), getattr(value, "filename", None) or None)]


def _files_in_text(text: str, role: str) -> Sequence[File | None]:
    if text[:2] in ("['", '["', "[]") and text[-1] == "]":  # a list, saved in a CSV
        if not isinstance(items := unpack(text), list):
            raise SampleFault(f"{role} is not a valid list: {text[:200]}")
        return places(items, role)
    if (prefix := BASE64.match(text)) and "." not in text[prefix.end() :]:
        try:
            return [File(base64.b64decode(text[prefix.end() :] + "==", altchars="-_"))]
        except ValueError:
            raise SampleFault(f"{role} is not valid base64: {text[:40]}...") from None
    if len(text) > 4096:
        raise SampleFault(f"{role} is neither a path nor a picture in base64: {text[:40]}...")
    return [File(FileName(text))]


def _encode(value: Any, role: str) -> bytes:
    file = io.BytesIO()
    try:
        if hasattr(value, "getbands"):
            image = value.convert("RGB") if value.mode in ("CMYK", "YCbCr", "HSV") else value
            image.save(file, "PNG", exif=value.getexif())
        elif not is_array(value):
            raise SampleFault(f"{role} is not a path or a picture: it is a {type(value).__name__}")
        elif hasattr(value, "pixels"):
            from shard_tools.build.check.pictures import encode_pixels

            return encode_pixels(value.pixels.cpu().numpy(), value.fps, value.times, role == "mask")
        else:
            return encode_array(value)
    except (OSError, ValueError, TypeError) as error:
        raise SampleFault(f"{role} can't be saved: {error}") from None
    return file.getvalue()


def encode_array(value: Any) -> bytes:
    """An array or a tensor as `.npy`, or as `.safetensors` for bfloat16, which NumPy lacks."""
    if not isinstance(value, np.ndarray):
        torch, tensor = sys.modules["torch"], value.detach().cpu().contiguous()  # the caller's
        if tensor.dtype == torch.bfloat16:
            data = tensor.view(torch.int16).numpy().tobytes()
            entry = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [0, len(data)]}
            header = json.dumps({"tensor": entry}).encode()
            header += b" " * (-len(header) % 8)
            return len(header).to_bytes(8, "little") + header + data
        value = tensor.numpy()
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return file.getvalue()


def field_members(name: str, value: Any) -> dict[str, File]:
    """A file is copied, text becomes `NAME.txt`, and anything else `NAME.json`.

    A list of files is numbered from 0. So is a list of texts, if the name is `turn` or ends in `*`.
    """
    value = as_list(plain(value))
    if is_blank(value):
        return {}
    if name == "json" or "." in name:
        return {name: _named_member(name, value)}
    is_numbered, name = name == "turn" or name.endswith("*"), name.removesuffix("*")
    is_list = isinstance(value, list | tuple) and not isinstance(value, File)
    if name in ("mask", "step", "chosen", "rejected") or (is_file(value) and name != "turn"):
        found = places(value, name)
        if len(found) == 1 and not (is_list or is_numbered or name == "step"):
            return {_member_name(name, file): file for file in found if file}
        return {_member_name(f"{name}{n}", file): file for n, file in enumerate(found) if file}
    if is_numbered:
        items = value if is_list else [value]
        return {f"{name}{n}.txt": _named_member(".txt", item) for n, item in enumerate(items)}
    if isinstance(value, str):
        return {f"{name}.txt": File(_text(value, name))}
    return {f"{name}.json": File(_json(value, name))}


def _member_name(name: str, file: File) -> str:
    """A picture gets the extension of its content, and any other file keeps its own."""
    path = file.content.text if isinstance(file.content, FileName) else file.path or ""
    extension = extension_of(path)
    if extension == "caption":
        return f"{name}.txt"
    is_told = isinstance(file.content, FileName) or extension in FILE_KINDS
    if not is_told or not extension.isalnum() or FILE_KINDS.get(extension) in PICTURES:
        return f"{name}.*"
    return f"{name}.{extension}"


def _named_member(name: str, value: Any) -> File:
    """The content for a name that ends in `txt` or `json`."""
    extension = name.rpartition(".")[2]
    if isinstance(value, File):
        return value
    if isinstance(value, str) and is_file(value) and extension_of(value.strip()) == extension:
        return File(FileName(value.strip()))
    if extension == "txt":
        return File(_text(value, name))
    return File(value if isinstance(value, bytes) else _json(value, name))


def prompt_members(value: Any, meta: Content | None, markup: str | None) -> dict[str, Content]:
    """Of a list, the first is the `txt` member, and all are `prompts` in the `json` member."""
    if isinstance(value, File):
        return {"txt": value.content}
    if isinstance(value, str):
        if value.endswith((".txt", ".caption")) and _CAPTION_FILE.fullmatch(value):
            return {"txt": FileName(value)}
        if markup:
            value = re.sub(markup, "", value)
        value = as_list(value)
    elif is_blank(value):
        return {}
    if not isinstance(value, list | tuple):
        return {"txt": _text(value, "prompt")}
    texts = [text for item in value if not is_blank(item) and (text := _text(item, "prompt"))]
    if not texts:
        return {}
    try:
        stored = json.loads(meta) if isinstance(meta, bytes) else {}
        return {"txt": texts[0], "json": _json(stored | {"prompts": [t.decode() for t in texts]})}
    except (ValueError, TypeError):
        raise SampleFault("json is not an object, so the prompts can't join it") from None


def seconds(value: Any, role: str) -> float:
    """A time such as 75.5, "75,5", "00:01:15.500", or a duration."""
    if isinstance(value, Duration):
        value = f"{value.seconds:f}"
    text = str(plain(value)).strip().replace(",", ".").removeprefix("0 days ")  # as pandas writes
    if not re.fullmatch(r"(\d{1,9}:){0,2}(\d+\.?\d*|\.\d+)(e-\d+)?", text, re.ASCII):
        raise SampleFault(f"{role} is not a time in seconds or as H:M:S: {text[:40]!r}")
    return sum(float(part) * 60**n for n, part in enumerate(reversed(text.split(":"))))


def _text(value: Any, role: str) -> bytes:
    value = plain(value)
    if not isinstance(value, str | bytes | int | float):
        raise SampleFault(f"{role} is not text: it is a {type(value).__name__}")
    try:
        text = decode_text(value) if isinstance(value, bytes) else str(value)
        return unsigned(clean_text(text)).encode()
    except UnicodeEncodeError:
        raise SampleFault(f"{role} is not valid Unicode: it has half a surrogate pair") from None
    except SampleFault as fault:
        raise SampleFault(f"{role} {fault}") from None


def _json(value: Any, role: str = "json") -> bytes:
    try:
        return unsigned(json.dumps(value, ensure_ascii=False)).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise SampleFault(f"{role} can't be saved as JSON: {error}") from None
