"""Opens, hashes and probes each member of a draft. Scales it, cuts it or joins its frames."""

import functools
import hashlib
import os
import stat
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from shard_tools.build.cells import encode_array
from shard_tools.build.choices import Choices
from shard_tools.build.files.frames import frame_numbers, frame_times, frames_in_order
from shard_tools.build.files.paths import Roots
from shard_tools.build.roles.names import file_kind
from shard_tools.build.row_draft import Content, FileName, FilePart, RowDraft, Window
from shard_tools.build.write.shard_writer import HEAD_BYTES
from wdsloader import limits
from wdsloader.errors import SampleFault
from wdsloader.media.arrays import decode_array
from wdsloader.media.formats import identify, looks_like_picture
from wdsloader.media.members import PICTURE_KINDS, Member, describe_member, is_pickle
from wdsloader.media.text import decode_json, decode_text
from wdsloader.storage import Storage, is_remote
from wdsloader.storage.local.files import read_at

DEFAULT_FPS = 25
SMALL_BYTES = 2**14  # Such a file costs less to spool than to open again.

_EXTENSIONS = {
    "jpeg": "jpg", "jpeg2000": "jp2", "matroska": "mkv", "mpegts": "ts", "mpeg": "mpg",
    "mov": "mp4", "ogg": "ogv", "asf": "wmv",
}  # fmt: skip
_OTHER_FILES = {b"\x93NUMPY": "npy", b"PK\x03\x04": "npz", b"fLaC": "flac", b"ID3": "mp3"}
_LAST_BYTES = {"jpeg": b"\xff\xd9", "png": b"IEND\xaeB`\x82"}
_ROLES = {"src.*": "source", "tgt.*": "target", "txt": "prompt"}
_LEADING = ("src", "tgt")  # Their clips set the frames at which the others are cut.
_CHUNK_BYTES = 2**20

FileVersion = tuple[int, int] | None


class Checked(NamedTuple):
    suffix: str
    kind: str
    content: bytes | FilePart
    length: int
    checksum: int  # xxh3 of the bytes to store
    described: list[Member]  # not yet placed in a tar
    original_hash: str  # SHA-256 of the file before it was scaled down


def file_version(path: str) -> FileVersion:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_ctime_ns


class Checker:
    """`seen` holds every file that was looked for, so that a later run can tell if one changed.

    `counts` has how many clips were "joined" from frames, and how many were "cut".
    """

    def __init__(self, choices: Choices, roots: Roots, storage: Storage) -> None:
        self._choices, self._roots, self._storage = choices, roots, storage
        self.seen: dict[str, FileVersion] = {}
        self.counts: Counter[str] = Counter()
        self._fetched: dict[str, bytes | None] = {}
        self._lead: Any = None  # the row's first video that is cut
        self._numbers: list[int] | None = None  # of the row's first folder of frames
        # The windows of a long video follow each other in a table.
        self._clip = functools.lru_cache(4)(_open_clip)

    def fetch(self, drafts: Iterable[RowDraft]) -> None:
        """Download the remote files of these rows together."""
        names = (c for draft in drafts for c in draft.members.values() if isinstance(c, FileName))
        urls = list({url for name in names for url in self._roots.urls(name)})
        files = self._storage.read_files(urls, limits.MAX_MEMBER_BYTES) if urls else []
        self._fetched = dict(zip(urls, files, strict=True))

    def check(self, draft: RowDraft) -> list[Checked]:
        """Raises `SampleFault`, with the member's role and file in its message."""
        self._lead = self._numbers = None
        if not draft.window:
            return [self._member(name, content, None) for name, content in draft.members.items()]
        names = list(draft.members)
        names.sort(key=lambda name: (_stem(name) not in _LEADING, file_kind(name) == "sound"))
        checked = {name: self._member(name, draft.members[name], draft.window) for name in names}
        return [checked[name] for name in draft.members]

    def _member(self, name: str, content: Content, window: Window | None) -> Checked:
        try:
            located = self._open(name, content) if isinstance(content, FileName) else content
            checked = self._check(name, located)
            if window or self._choices.max_side:
                return self._changed(checked, window)
            return checked
        except (OSError, UnicodeEncodeError, SampleFault) as error:
            raise _fault(_ROLES.get(name, name.removesuffix(".*")), content, error) from None

    def _open(self, member: str, name: FileName) -> bytes | FilePart:
        if name.frames:
            return self._join_frames(member, name.frames)
        try:
            return self._locate(name)
        except IsADirectoryError as error:
            names = frames_in_order(os.listdir(error.filename))
            if not names:
                raise SampleFault("is a folder with no frames in it") from None
            return self._join_frames(member, [FileName(f"{name.places[0]}/{n}") for n in names])

    def _locate(self, name: FileName) -> bytes | FilePart:
        if not name.copies:
            return self._file(name.text)
        first, *others = [c if isinstance(c, FilePart) else self._file(c) for c in name.places]
        if others and any(_whole(other) != _whole(first) for other in others):
            raise SampleFault(
                "is ambiguous: several archives hold different files of this name. Put the "
                "archive's name in front, with --rename or a template such as 'edited/{video}'"
            )
        return first

    def _file(self, text: str) -> bytes | FilePart:
        joined = self._roots.join(text)
        if self._roots.has_urls and is_remote(joined):
            self.seen["remote"] = 0, 0  # so that a later run looks again
            url = self._roots.resolve(text)
            data = self._fetched.get(url) or self._storage.read_file(url, limits.MAX_MEMBER_BYTES)
            if data is None:
                raise FileNotFoundError
            return data
        self.seen[joined] = None
        status = os.lstat(joined)
        if is_link := stat.S_ISLNK(status.st_mode):
            status = os.stat(joined)
        self.seen[joined] = status.st_size, status.st_ctime_ns
        path = self._roots.real_path(joined, is_link)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(0, "it is a folder", path)
        if not stat.S_ISREG(status.st_mode):
            raise SampleFault("is not a regular file")
        part = FilePart(path, 0, status.st_size)
        return _whole(part) if part.length <= SMALL_BYTES else part

    def _join_frames(self, member: str, frames: Iterable[FileName]) -> bytes:
        from shard_tools.build.check.pictures import join_frames

        numbers = frame_numbers([frame.text for frame in frames])
        if not member.startswith("ref"):
            self._numbers = self._numbers or numbers
            if differing := set(numbers) ^ set(self._numbers):
                raise SampleFault(
                    f"has other frames than its partner: only one has frame {min(differing)}"
                )
        self.counts["joined"] += 1
        fps = self._choices.fps or DEFAULT_FPS
        return join_frames(
            lambda: (_whole(self._locate(frame)) for frame in frames),
            frame_times(numbers, fps),
            fps,
            self._choices.max_side,
            _stem(member) == "mask",
        )

    def _check(self, name: str, content: bytes | FilePart) -> Checked:
        length = len(content) if isinstance(content, bytes) else content.length
        if length > limits.MAX_MEMBER_BYTES:
            raise SampleFault(
                f"is too large: {length:,} bytes, the limit is {limits.MAX_MEMBER_BYTES:,}"
            )
        first, last, checksum, sha256 = _read_through(content)
        head = first[:HEAD_BYTES]

        def whole() -> bytes:
            return first if len(first) == length else _whole(content)

        suffix = name[:-1] + _extension(head) if name.endswith(".*") else name
        described = describe_member(suffix, 0, length, 0, head, whole)
        member = described[0]
        if member.fault and not is_pickle(suffix):  # A pickle is never loaded, but may be copied.
            raise SampleFault(member.fault)
        if member.kind in PICTURE_KINDS:
            # An odd end is a cut file, or harmless data after the picture. Decoding tells which.
            end = b"" if suffix.endswith(".gz") else _LAST_BYTES.get(identify(head), b"")
            if self._choices.decode or not last.endswith(end):
                from shard_tools.build.check.pictures import check_decodes

                check_decodes(whole(), member.kind)
            if (
                self._choices.varedit
                and member.kind == "image"
                and suffix.rpartition(".")[0] in _LEADING
            ):
                suffix = f"{_stem(suffix)}.jpg"
                described = [member._replace(suffix=suffix)]
        elif member.kind == "json":
            decode_json(whole(), suffix)
        elif suffix.rpartition(".")[2] == "txt":
            decode_text(whole())
        return Checked(suffix, member.kind, content, length, checksum, described, sha256)

    def _changed(self, checked: Checked, window: Window | None) -> Checked:
        """Cut to the window and scaled down, as far as it is of a kind that can be."""
        from shard_tools.build.check import pictures

        member, content, max_side = checked.described[0], checked.content, self._choices.max_side
        is_mask = _stem(member.suffix) == "mask"
        if window and member.kind == "video":
            clip = self._clip(content)
            self._lead = self._lead or clip
            self.counts["cut"] += 1
            data = pictures.cut_clip(clip, window, max_side, is_mask, self._lead)
            return self._check(_name_for(member, data), data)
        if window and file_kind(f"x.{member.suffix}") == "sound":
            self.counts["cut"] += 1
            data = pictures.cut_sound(_whole(content), window, self._lead)
            return self._check(_name_for(member, data), data)
        if window and self._lead and member.suffix.endswith(".npy"):
            array = decode_array(_whole(content), member.suffix)
            if (cut := pictures.cut_array(array, window, self._lead)) is not None:
                return self._check(member.suffix, encode_array(cut))
        if (
            member.kind in PICTURE_KINDS
            and max_side
            and max(member.height, member.width) > max_side
        ):
            data = pictures.downscale(_whole(content), member.kind, max_side, is_mask)
            scaled = self._check(_name_for(member, data), data)
            return scaled._replace(original_hash=checked.original_hash)
        return checked


def _open_clip(content: bytes | FilePart) -> Any:
    from shard_tools.build.check.pictures import InputClip

    return InputClip.of(_whole(content))


def _fault(role: str, content: Content, error: Exception) -> SampleFault:
    file = content.text[:300] if isinstance(content, FileName) else ""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return SampleFault(f"{role} is missing: {file} does not exist")
    if isinstance(error, OSError):
        return SampleFault(f"{role} can't be read: {file} ({error.strerror})")
    if isinstance(error, UnicodeEncodeError):
        return SampleFault(f"{role} has a name that is not valid Unicode")
    cause, _, detail = str(error).partition(": ")
    if file:
        detail = f"{file} ({detail})" if detail else file
    return SampleFault(f"{role} {cause}: {detail}" if detail else f"{role} {cause}")


def _stem(suffix: str) -> str:
    return suffix.partition(".")[0]


def _name_for(member: Member, data: bytes) -> str:
    """A still named only by its extension, such as `png`, is known to readers by that name."""
    stem, _, extension = member.suffix.removesuffix(".gz").rpartition(".")
    if stem:
        return f"{stem}.*"
    return extension if member.kind == "image" else _extension(data[:HEAD_BYTES])


def _read_through(content: bytes | FilePart) -> tuple[bytes, bytes, int, str]:
    """Its first chunk, its last bytes, its xxh3 and its SHA-256."""
    if isinstance(content, FilePart) and content.length > _CHUNK_BYTES:
        checksum, sha256, first, last = xxhash.xxh3_64(), hashlib.sha256(), b"", b""
        with open(content.path, "rb", buffering=0) as file:
            for start in range(0, content.length, _CHUNK_BYTES):
                count = min(_CHUNK_BYTES, content.length - start)
                chunk = read_at(file.fileno(), content.offset + start, count)
                checksum.update(chunk)
                sha256.update(chunk)
                first, last = first or chunk, last[-16:] + chunk[-16:]
        return first, last, checksum.intdigest(), sha256.hexdigest()
    data = _whole(content)
    return data, data[-16:], xxhash.xxh3_64_intdigest(data), hashlib.sha256(data).hexdigest()


def _whole(content: bytes | FilePart) -> bytes:
    if isinstance(content, bytes):
        return content
    fd = os.open(content.path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block
    try:
        return read_at(fd, content.offset, min(content.length, limits.MAX_MEMBER_BYTES))
    finally:
        os.close(fd)


def _extension(head: bytes) -> str:
    if not looks_like_picture(head):
        if found := next((e for start, e in _OTHER_FILES.items() if head.startswith(start)), None):
            return found
        if head[4:10] == b'\0\0\0\0{"':
            return "safetensors"
        if head[8:12] == b"WAVE":
            return "wav"
        if head.startswith(b"version https://git-lfs"):
            raise SampleFault("is a Git LFS pointer: run `git lfs pull`")
    format = identify(head)
    if format == "matroska" and b"webm" in head[:64]:
        return "webm"
    if format == "mov" and head[8:12] in (b"qt  ", b"M4A "):
        return "mov" if head[8:9] == b"q" else "m4a"
    return _EXTENSIONS.get(format, format)
