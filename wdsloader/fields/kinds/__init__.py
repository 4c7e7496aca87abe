"""Every field kind. A field with no stated kind gets the first that claims it."""

from wdsloader.fields.field import Field
from wdsloader.fields.kind import Kind
from wdsloader.fields.kinds.array import Array
from wdsloader.fields.kinds.audio import Audio
from wdsloader.fields.kinds.latent import Latent, LatentReference
from wdsloader.fields.kinds.pictures import Mask, Picture, Reference
from wdsloader.fields.kinds.raw import Bytes
from wdsloader.fields.kinds.text import Text, Value

_IN_ORDER = (Reference, Mask, Picture, LatentReference, Latent, Array, Audio, Bytes, Value, Text)

KINDS: dict[str, Kind] = {kind.name: kind() for kind in _IN_ORDER}


def kind_of(field: Field) -> Kind:
    """Of a field whose kind is settled."""
    return KINDS[field.kind or ""]
