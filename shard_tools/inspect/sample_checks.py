"""What `verify` asks of each sample: its fields, and on request that its members decode."""

from collections.abc import Iterator, Sequence

import numpy as np

from shard_tools.inspect.usual_fields import present_fields
from wdsloader.dataset.format.index import ShardIndex, member_faults
from wdsloader.dataset.format.member_records import overlay_layouts
from wdsloader.errors import SampleFault
from wdsloader.fields.field import FieldsOption, Layout, parse_fields
from wdsloader.fields.member_matching import match_layout, settle_kind
from wdsloader.media.arrays import decode_array
from wdsloader.media.members import PICTURE_KINDS, Member
from wdsloader.media.text import decode_json, decode_text
from wdsloader.storage import Storage
from wdsloader.storage.local.files import read_at


def field_faults(
    index: ShardIndex, fields: FieldsOption | None, layouts: list[Layout], variants: int
) -> Iterator[str]:
    """`layouts` are the whole data set's, which say what a sample is expected to have."""
    for key, suffix, cause in member_faults(index):
        yield f"sample {key}: {suffix} {cause}"
    wanted, layouts = parse_fields(fields), layouts or index.layouts
    if fields:
        wanted = {name: settle_kind(name, field, layouts) for name, field in wanted.items()}
    else:
        wanted = present_fields(wanted, layouts)
    for number, layout in enumerate(index.layouts):
        turns: Sequence[int | None] = range(variants) if variants > 1 else [None]
        matches = [match_layout(wanted, overlay_layouts((layout,), (n,))[0]) for n in turns]
        if match := next((one for one in matches if one.cause), None):
            for row in np.flatnonzero(index.layout_ids == number).tolist():
                yield f"sample {index.key(row)}: {match.faulty_field} {match.cause}"


def decoding_faults(storage: Storage, url: str, index: ShardIndex) -> Iterator[str]:
    with storage.unpacked(url) as (file, _):
        for row in range(len(index)):
            members = index.members(row)
            named = {member.suffix.partition(":")[0] for member in members if ":" in member.suffix}
            for member in members:
                try:
                    if not (member.fault or member.suffix in named):  # Its tensors are checked.
                        _decode(file.fileno(), member)
                except SampleFault as fault:
                    yield f"sample {index.key(row)}: {member.suffix} {fault}"


def _decode(fd: int, member: Member) -> None:
    """Members of other types may hold anything."""
    from shard_tools.build.check.pictures import check_decodes

    if member.kind in PICTURE_KINDS:
        check_decodes(read_at(fd, member.offset, member.length), member.kind)
    elif member.kind == "array":
        array = decode_array(read_at(fd, member.offset, member.length), member.suffix)
        if bad := array.size - np.count_nonzero(np.isfinite(array)):
            raise SampleFault(f"holds NaN or infinity: {bad:,} of its {array.size:,} values")
    elif member.kind == "json":
        decode_json(read_at(fd, member.offset, member.length), member.suffix)
    elif member.kind == "text" and "txt" in member.suffix.split(".")[-2:]:
        decode_text(read_at(fd, member.offset, member.length), member.suffix)
