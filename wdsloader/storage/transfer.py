"""What users can set about reading from storage."""

from dataclasses import dataclass

from wdsloader.basics.checks import check_int, check_positive

# The storage option by which a user declares that one tool at a time changes a data set.
ONE_WRITER = "one_writer"


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """How files are read from mounts and servers.

    Args:
        timeout: Seconds without progress after which a read is given up, over all its attempts.
            It also bounds the silence of a `pipe:` command. A wait that a server asks for does
            not count.
        retries: How often one failed read is tried again within that time.
        connections: How many requests, or reads from a mount, one process has in flight.
        cache_bytes: Keep remote reads on local disk, up to this many bytes for the whole node.
            With `None` they are not kept; compressed and `pipe:` sources always are.
    """

    timeout: float = 60.0
    retries: int = 24
    connections: int = 64
    cache_bytes: int | None = None

    def __post_init__(self) -> None:
        check_positive("timeout", self.timeout)
        check_int("retries", self.retries, 0)
        check_int("connections", self.connections)
        if self.cache_bytes is not None:
            check_int("cache_bytes", self.cache_bytes)
