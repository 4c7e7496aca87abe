"""Members that are stored compressed, such as `txt.gz`."""

import gzip
import io
import zlib

from wdsloader.errors import SampleFault
from wdsloader.media.formats import Data

MAX_UNPACKED_BYTES = 256 * 2**20  # of a gzip member, or of one array in a compressed .npz
GZIP_MAGIC = b"\x1f\x8b\x08"


def check_length(length: int, limit: int) -> None:
    if length > limit:
        raise SampleFault(f"is too large: {length:,} bytes, the limit is {limit:,}")


def gunzipped(data: Data, limit: int = MAX_UNPACKED_BYTES) -> Data:
    """What a gzip file holds. Other data comes back as it is."""
    if data[:3] != GZIP_MAGIC:
        return data
    unpacked = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while part := file.read(2**20):
                if unpacked.tell() + len(part) > limit:
                    raise SampleFault(f"is too large: it unpacks to over {limit:,} bytes")
                unpacked.write(part)
    except EOFError:
        raise SampleFault("is truncated") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise SampleFault(f"is not valid gzip: {error}") from None
    return unpacked.getvalue()


def gunzipped_head(head: bytes) -> bytes:
    """The first bytes of what a gzip file holds, from its own first bytes."""
    try:
        return zlib.decompressobj(wbits=31).decompress(head, 4096)
    except zlib.error as error:
        raise SampleFault(f"is not valid gzip: {error}") from None


def type_of(suffix: str) -> str:
    """The extension that tells a member's type: `npy` for `tgt.npy` and for `tgt.npy.gz`."""
    return suffix.partition(":")[0].removesuffix(".gz").rpartition(".")[2]
