import pytest

from wdsloader.dataset.format.keys import group_members


def grouped(names):
    groups = group_members(names.split())
    return [
        f"{g.key}:{','.join(suffix for suffix, _ in g.members)}{'!' * bool(g.fault)}"
        for g in groups
    ]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        # WebDataset's rule, with suffixes of several parts
        ("0.cam0.rgb.png 0.cam1.rgb.png 0.meta.json", ["0:cam0.rgb.png,cam1.rgb.png,meta.json"]),
        ("0.src.jpg 0.src.txt 0.tgt.jpg 0.tgt.txt", ["0:src.jpg,src.txt,tgt.jpg,tgt.txt"]),
        ("0.ref.0.jpg 0.ref.1.jpg 0.txt", ["0:ref.0.jpg,ref.1.jpg,txt"]),
        ("0.src.jpg 0.mask.src.png 0.latent.src.npy", ["0:src.jpg,mask.src.png,latent.src.npy"]),
        ("0.old.jpg 0.old.txt 1.old.jpg 1.old.txt", ["0:old.jpg,old.txt", "1:old.jpg,old.txt"]),
        ("0.src.jpg 0.src.mp4 0.txt", ["0:src.jpg,src.mp4,txt"]),
        # keys with dots
        ("a.src.jpg a.txt a.v1.src.jpg a.v1.txt", ["a:src.jpg,txt", "a.v1:src.jpg,txt"]),
        (
            "a.jpg.src.png a.jpg.txt b.jpg.src.png b.jpg.txt",
            ["a.jpg:src.png,txt", "b.jpg:src.png,txt"],
        ),
        ("a.1.jpg a.1.txt a.2.jpg a.2.txt", ["a.1:jpg,txt", "a.2:jpg,txt"]),
        ("a.v1.old.jpg a.v1.new.jpg a.v1.txt", ["a.v1:old.jpg,new.jpg,txt"]),
        # repeated keys
        ("0.src.jpg 0.txt 0.src.png 0.txt", ["0:src.jpg,txt", "0:src.png,txt"]),
        ("0.src.jpg 0.txt 1.txt 0.txt 0.src.jpg", ["0:src.jpg,txt", "1:txt", "0:txt,src.jpg"]),
        ("0.src.jpg 0.src.jpg 0.txt 0.txt", ["0:src.jpg,txt!", "0:src.jpg,txt!"]),
        ("0.txt 0.src.jpg 0.txt", ["0:txt,src.jpg!", "0:txt!"]),
    ],
)
def test_grouping(names, expected):
    assert grouped(names) == expected
