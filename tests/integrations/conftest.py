import pytest

from tests.samples import MIXED_SHAPES, triple, write_set, write_tar


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Uneven shards of 27 images and clips, and their keys. On 2 ranks an epoch is 7 steps."""
    folder = tmp_path_factory.mktemp("data")
    return folder, write_set(folder, (17, 0, 1, 9), MIXED_SHAPES)


@pytest.fixture(scope="session")
def damaged(tmp_path_factory):
    """Uneven shards in which three more samples fail only when decoded, and the good keys."""
    folder = tmp_path_factory.mktemp("damaged")
    keys = write_set(folder, (17, 0, 1, 5), MIXED_SHAPES)
    members = {}
    for number in range(3):
        members |= triple(f"bad{number}", seed=number)
        picture = members[f"bad{number}.tgt.png"]
        members[f"bad{number}.tgt.png"] = picture[:60] + bytes(len(picture) - 72) + picture[-12:]
    write_tar(folder / "shard-bad.tar", members)
    return folder, keys
