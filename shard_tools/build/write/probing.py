"""Opens and probes each member of a draft. Scales it, cuts it or joins its frames if it has to."""

import functools
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import xxhash

from shard_tools.build.draft import Choices, Content, FileName, FilePart, RowDraft, Window
from shard_tools.build.inputs.cells import encode_array, prompt_members
from shard_tools.build.inputs.expressions import select
from shard_tools.build.inputs.folders import (
    check_series,
    frames_in_order,
    has_gaps,
    sidecar_selector,
)
from shard_tools.build.inputs.paths import Roots
from shard_tools.build.write.shard_writer import HEAD_BYTES
from wdsloader import limits
from wdsloader.errors import SampleFault
from wdsloader.media.arrays import decode_array
from wdsloader.media.formats import identify
from wdsloader.media.masks import MaskReader
from wdsloader.media.members import PICTURE_KINDS, Member, describe_member, is_pickle
from wdsloader.media.text import decode_json, decode_text
from wdsloader.storage import Storage, is_remote
from wdsloader.storage.local.files import read_at

DEFAULT_FPS = 25

_EXTENSIONS = {
    "jpeg": "jpg", "jpeg2000": "jp2", "matroska": "mkv", "mpegts": "ts", "mpeg": "mpg",
    "mov": "mp4", "ogg": "ogv", "asf": "wmv",
}  # fmt: skip
_LAST_BYTES = {"jpeg": b"\xff\xd9", "png": b"IEND\xaeB`\x82"}
_ROLES = {"src.*": "source", "tgt.*": "target", "txt": "prompt"}

_CHUNK_BYTES = 2**20

Version = tuple[int, int] | None


class Checked(NamedTuple):
    suffix: str
    content: bytes | FilePart
    length: int
    checksum: int  # xxh3 of the bytes to store
    described: list[Member]  # not yet placed in a tar
    original_hash: str  # SHA-256 of the file before it was scaled down


def file_version(path: str) -> Version:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_ctime_ns


class Checker:
    """`seen` holds every file that was looked for, so that a later run can tell if one changed."""

    def __init__(self, choices: Choices, roots: Roots, storage: Storage) -> None:
        self._choices, self._roots, self._storage = choices, roots, storage
        self.seen: dict[str, Version] = {}
        self.guessed_fps = 0  # how many clips
        self.gapped: list[str] = []  # folders of frames
        self._first_cut: Any = None  # the row's first video
        self._fetched: dict[str, bytes | None] = {}
        # The windows of a long video follow each other in a table.
        self._video = functools.lru_cache(3)(self._open_video)

    def fetch(self, drafts: Iterable[RowDraft]) -> None:
        """Download the remote files of these rows together."""
        names = (c for draft in drafts for c in draft.members.values() if isinstance(c, FileName))
        urls = list({url for name in names for url in self._roots.urls(name)})
        files = self._storage.read_files(urls, limits.MAX_MEMBER_BYTES) if urls else []
        self._fetched = dict(zip(urls, files, strict=True))

    def check(self, draft: RowDraft) -> list[Checked]:
        """Raises `SampleFault`, with the member's role and file in its message."""
        self._first_cut = None
        return [self._member(*member, draft.window) for member in draft.members.items()]

    def _member(self, name: str, content: Content, window: Window | None) -> Checked:
        role = _ROLES.get(name, name.removesuffix(".*"))
        file = f"{content.text[:300]} " if isinstance(content, FileName) else ""
        try:
            if isinstance(content, FileName):
                content = self._join_frames(name, content) or self._locate(content)
                if name == "txt" and (selector := sidecar_selector(self._choices)):
                    value = select({"json": decode_json(_whole(content), "json")}, selector)
                    if not (content := prompt_members(value, None).get("txt", b"")):
                        raise SampleFault(f"is not in its file: {selector}")
            is_cut = window and name.partition(".")[0] in ("src", "tgt", "mask")
            return self._check(name, content, window if is_cut else None)
        except (FileNotFoundError, NotADirectoryError):
            raise SampleFault(f"{role} is missing: {file}does not exist") from None
        except OSError as error:
            raise SampleFault(f"{role} can't be read: {file}({error.strerror})") from None
        except UnicodeEncodeError:
            raise SampleFault(f"{role} has a name that is not valid Unicode") from None
        except SampleFault as fault:
            cause, _, detail = str(fault).partition(": ")
            detail = f"{file}({detail})" if file and detail else file or detail
            raise SampleFault(f"{role} {cause}{': ' * bool(detail)}{detail.strip()}") from None

    def _locate(self, name: FileName) -> bytes | FilePart:
        if name.fault:
            raise SampleFault(name.fault)
        first, *others = (c if isinstance(c, FilePart) else self._file(c) for c in name.places)
        if any(_whole(other) != _whole(first) for other in others):
            raise SampleFault(
                "is ambiguous: several archives hold different files of this name. Put the "
                "archive's folder in front, with --rename or a template such as 'edited/{video}'"
            )
        return first

    def _file(self, text: str) -> bytes | FilePart:
        joined = self._roots.join(text)
        self.seen[joined] = file_version(joined)
        path = self._roots.resolve(text)
        if not is_remote(path):
            if not stat.S_ISREG((status := os.stat(path)).st_mode):
                raise SampleFault("is not a regular file")
            return FilePart(path, 0, status.st_size)
        data = self._fetched.get(path) or self._storage.read_file(path, limits.MAX_MEMBER_BYTES)
        if data is None:
            self.seen[joined] = 0, 0  # so that a later run looks again
            raise FileNotFoundError
        return data

    def _join_frames(self, name: str, folder: FileName) -> bytes | None:
        frames, path = folder.frames, self._roots.join(folder.text)
        if not (frames or folder.copies) and os.path.isdir(path):
            self.seen[path] = file_version(path)
            names = frames_in_order(os.listdir(self._roots.resolve(folder.text)))
            frames = tuple(FileName(f"{folder.text}/{name}") for name in names)
        if not frames:
            return None
        from shard_tools.build.write.pictures import join_frames

        check_series(frame.text for frame in frames)
        self.gapped += [folder.text] * has_gaps(frame.text for frame in frames)
        choices, pictures = self._choices, (_whole(self._locate(frame)) for frame in frames)
        self.guessed_fps += not choices.fps
        fps = choices.fps or DEFAULT_FPS
        return join_frames(pictures, len(frames), fps, choices.max_side, _is_mask(name))

    def _open_video(self, content: bytes | FilePart, mask: bool) -> Any:
        from wdsloader.media.video.clip import Video

        return Video(_whole(content), mask=MaskReader() if mask else None)

    def _check(self, name: str, content: bytes | FilePart, window: Window | None = None) -> Checked:
        length, limit = (
            len(content) if isinstance(content, bytes) else content.length,
            limits.MAX_MEMBER_BYTES,
        )
        if length > limit:
            raise SampleFault(f"is too large: {length:,} bytes, the limit is {limit:,}")
        with _reader(content) as read:
            head = read(0, HEAD_BYTES)
            tail = head if length <= HEAD_BYTES else read(length - HEAD_BYTES, HEAD_BYTES)
            checksum, sha256 = xxhash.xxh3_64(head), hashlib.sha256(head)
            for start in range(HEAD_BYTES, length, _CHUNK_BYTES):
                chunk = read(start, min(_CHUNK_BYTES, length - start))
                checksum.update(chunk)
                sha256.update(chunk)
            suffix = name[:-1] + _extension(head) if name.endswith(".*") else name
            described = describe_member(suffix, 0, length, 0, head, lambda: read(0, length))
        member, choices = described[0], self._choices
        if member.fault and not is_pickle(suffix):  # A pickle is never loaded, but may be copied.
            raise SampleFault(member.fault)
        if member.kind in PICTURE_KINDS:
            if changed := self._cut_or_scaled(member, content, window):
                return changed
            # An odd end is a cut file, or harmless data after the picture. Decoding tells which.
            last = b"" if suffix.endswith(".gz") else _LAST_BYTES.get(identify(head), b"")
            if choices.decode or not tail.endswith(last):
                from shard_tools.build.write.pictures import check_decodes

                check_decodes(_whole(content), member.kind)
            if choices.varedit and member.kind == "image" and suffix[:4] in ("src.", "tgt."):
                suffix = f"{suffix[:3]}.jpg" if suffix.count(".") == 1 else suffix
                described = [member._replace(suffix=suffix)]
        elif member.kind == "array" and _is_mask(suffix) and window and self._first_cut:
            from shard_tools.build.write.pictures import cut_array

            array = cut_array(decode_array(_whole(content), suffix), window, self._first_cut)
            return self._check(name, content if array is None else encode_array(array))
        elif member.kind == "json":
            decode_json(_whole(content), suffix)
        elif suffix.rpartition(".")[2] == "txt":
            decode_text(_whole(content))
        return Checked(suffix, content, length, checksum.intdigest(), described, sha256.hexdigest())

    def _cut_or_scaled(
        self, member: Member, content: bytes | FilePart, window: Window | None
    ) -> Checked | None:
        size, max_side = (member.height, member.width), self._choices.max_side
        window = window if member.kind == "video" else None
        if not (window or (max_side and max(size) > max_side)):
            return None
        from shard_tools.build.write.pictures import cut_clip, downscale

        mask, original_hash = _is_mask(member.suffix), None
        if window:
            video = self._video(content, mask)
            self._first_cut = self._first_cut or video
            data = cut_clip(video, window, max_side, mask, self._first_cut)
        else:
            original_hash = hashlib.sha256(data := _whole(content)).hexdigest()
            data = downscale(data, member.kind, size, max_side or 0, mask=mask)
        stem, _, extension = member.suffix.removesuffix(".gz").rpartition(".")
        # A member named only by its extension, such as `png`, is known to readers by that name.
        bare = extension if member.kind == "image" else _extension(data[:HEAD_BYTES])
        checked = self._check(f"{stem}.*" if stem else bare, data)
        return checked._replace(original_hash=original_hash or checked.original_hash)


def _is_mask(suffix: str) -> bool:
    return suffix.partition(".")[0] == "mask"


@contextmanager
def _reader(content: bytes | FilePart) -> Iterator[Callable[[int, int], bytes]]:
    if isinstance(content, bytes):
        yield lambda start, count: content[start : start + count]
        return
    fd = os.open(content.path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block
    try:
        yield lambda start, count: read_at(fd, content.offset + start, min(count, content.length))
    finally:
        os.close(fd)


def _whole(content: bytes | FilePart) -> bytes:
    with _reader(content) as read:
        return read(0, limits.MAX_MEMBER_BYTES)


def _extension(head: bytes) -> str:
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    if head.startswith(b"version https://git-lfs"):
        raise SampleFault("is a Git LFS pointer: run `git lfs pull`")
    format = identify(head)
    if format == "matroska" and b"webm" in head[:64]:
        return "webm"
    return "mov" if format == "mov" and head[8:10] == b"qt" else _EXTENSIONS.get(format, format)
