"""A small set to precompute from, and a way to see what a call encodes."""

from shard_tools.precompute.precompute import precompute
from tests.samples import image_bytes, noise
from tests.tools.encoders import Spy, vae

PICTURES = {"source": "src", "target": "tgt"}
TEXT = {"prompt": "column:caption;txt"}


def rows(numbers):
    for n in numbers:
        picture = image_bytes(noise(16, 24, n))
        yield {"key": f"{n:02d}", "src": picture, "tgt": picture, "prompt": f"edit {n}", "score": n}


def encoded(data, out, fn=vae, **options):
    """The keys that got a new result. The check of the encoder sees a few others first."""
    count = precompute(data, out, spy := Spy(fn), **options).encoded
    return sorted(spy.keys[len(spy.keys) - count :])
