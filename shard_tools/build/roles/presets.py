"""What data sets and trainers call their columns, folders and endings. Only data.

A name is compared without its number, its plural and the `FILLER_WORDS`. So `source` also stands
for `source_img`, `Source Images`, `source_video_path`, `sources/` and `x_source.png`.
"""

from collections.abc import Mapping
from typing import NamedTuple

MEDIUM_WORDS = frozenset(
    {"image", "img", "picture", "pic", "photo", "video", "vid", "clip", "frame", "media"}
    | {"file", "filename", "filepath", "path", "jpg", "jpeg", "png", "webp", "mp4"}
)
FILLER_WORDS = MEDIUM_WORDS | {"name", "url", "dir", "local", "train", "training", "bytes"}

PICTURE_NAMES = {
    "source": (
        "src", "source", "input", "in", "before", "original", "origin", "orig", "org", "ori",
        "control", "ctrl", "controlnet", "cond", "condition", "conditioning", "condlabel", "hint",
        "kontext", "vace", "lq", "degraded",
    ),
    "target": (
        "tgt", "target", "output", "out", "after", "edited", "edit", "result", "gt",
        "ground truth", "groundtruth", "hq",
    ),
    "mask": ("mask", "masklabel"),  # and any name that ends in `mask`
    "ref": ("ref", "reference", "vace reference", "src ref"),
    "chosen": ("chosen", "winner", "win", "preferred"),
    "rejected": ("rejected", "loser", "lose", "dispreferred"),
    "step": ("step",),
}  # fmt: skip
# These count only beside a picture that is named for the opposite role: `raw` beside `edited`.
RELATIVE_NAMES = {
    "source": (
        "raw", "unedited", "start", "first", "low", "lr", "blur", "blurry", "noisy", "hazy", "rain",
        "rainy", "masked",
    ),
    "target": (
        "end", "last", "final", "high", "hr", "sharp", "clean", "clear", "norain", "retouched",
        "enhanced", "restored", "stylized", "styled", "tar", "trg", "dst", "dest",
    ),
    "chosen": ("w", "good", "better", "positive", "pos"),
    "rejected": ("l", "bad", "worse", "negative", "neg"),
}  # fmt: skip
# These assign no role. They show that two pictures may be a pair, and which is the likelier source.
HINT_NAMES = {
    "source": (
        "day", "summer", "old", "dark", "gray", "grey", "bw", "sketch", "lineart", "edge", "canny",
        "depth", "pose",
    ),
    "target": ("night", "winter", "new", "bright", "color", "colour", "rgb", "real"),
}  # fmt: skip
OPPOSITES = {"source": "target", "target": "source", "chosen": "rejected", "rejected": "chosen"}
# An instruction says what to change, and a caption what a picture shows. A prompt may be either.
TEXT_NAMES = {
    "instruction": (
        "instruction", "instruct", "edit instruction", "editing instruction", "edit prompt",
        "editing prompt", "edited prompt list", "edit text", "edit",
    ),
    "prompt": ("prompt", "txt"),
    "caption": ("caption", "cap", "text", "description"),
    "turn": ("turn",),
}  # fmt: skip
# Texts with these in their names may be the prompt, and may ask for an edit.
INSTRUCTION_WORDS = frozenset({"edit", "editing", "instruction", "instruct"})
TEXT_WORDS = INSTRUCTION_WORDS | {"prompt", "caption", "text", "content", "value"}
# Prompts that mostly start with these ask for an edit.
EDITING_VERBS = frozenset(
    {"add", "remove", "replace", "change", "make", "turn", "convert", "transform", "swap", "erase"}
    | {"delete", "put", "edit", "modify", "adjust", "recolor", "restore", "insert"}
)
KEY_NAMES = ("__key__", "key")
SPLIT_NAMES = ("split", "subset", "partition", "set", "data_split", "split_name", "phase")
NUMBERED_SPLIT_NAMES = ("split", "partition", "data_split", "split_id")
# Beside clips, numbers with these in their names may be a window: two columns, or one of lists.
START_WORDS = frozenset({"start", "begin"})
END_WORDS = frozenset({"end", "stop", "finish", "duration"})
SPAN_WORDS = frozenset({"timestamp", "timestamps", "span", "segment", "range", "cut", "window"})
NO_SECONDS_WORDS = frozenset({"frame", "idx", "index", "ms", "duration", "cut"})
# Beside a column with one of these in its name, two unnamed pictures may be rivals.
VERDICT_WORDS = frozenset({"label", "winner", "vote", "votes", "preference", "choice"})
# A text with one of these in its name would ask for the edit to be undone.
UNDOING_WORDS = frozenset(
    {"inverse", "inverted", "inv", "reverse", "reversed", "undo", "backward", "negative", "neg"}
)


class Preset(NamedTuple):
    """The selectors for an input that has all of `columns`, where names alone would not do.

    `roles` has `source`, `target`, `prompt` and fields. With `turns`, the target and the prompt
    are lists, and each target is the next one's source. `markup` is taken out of the prompt. The
    column `label` is 1 if `chosen` and `rejected` are as given, 0 if they swap, and else a tie.
    `entries` says how long a column's lists are, where 0 is no list. If some sets with these
    columns have the roles `otherwise`, both readings are only suggested.
    """

    name: str
    columns: tuple[str, ...]
    roles: dict[str, str]
    turns: bool = False
    markup: str | None = None
    label: str | None = None
    entries: Mapping[str, range] = {}
    otherwise: Mapping[str, str] = {}


_DIFFSYNTH = {"source": "edit_image", "target": "image"}
_QUESTION = "conversations[from=human,user][0].value"
_ANSWER = "conversations[from=gpt,assistant][0].value"
_PICO_TURNS = {
    "target": "files[id=edit_turn*,final_image].url",
    "prompt": "metadata_edit_turn_prompts",
}
# The first that fits is taken.
PRESETS = (
    Preset("AnyEdit", ("image_file", "edited_file", "visual_input"), {"ref0": "visual_input"}),
    Preset("DiffSynth-Studio", ("image", "edit_image", "prompt"), _DIFFSYNTH),
    Preset(
        "DiffSynth-Studio",
        ("image", "edit_image"),
        _DIFFSYNTH,
        otherwise={"source": "image", "target": "edit_image"},
    ),
    Preset(
        "Step1X-Edit",
        ("key", "ref_image_path", "caption"),
        {"source": "ref_image_path", "target": "key"},
    ),
    Preset("Cosmos", ("videos", "metas"), {"prompt": "metas"}),
    Preset(
        "BAGEL",
        ("image_list", "instruction_list"),
        {"source": "image_list[0]", "target": "image_list[1:]", "prompt": "instruction_list"},
        turns=True,
    ),
    Preset("LTX-Video", ("media_path", "reference_path"), {"source": "reference_path"}),
    Preset("CogVideoX", ("videos", "images"), {"source": "images", "target": "videos"}),
    Preset("DAVIS", ("jpegimages", "annotations"), {"target": "jpegimages", "mask": "annotations"}),
    Preset(
        "HPD v2",
        ("file_path", "human_preference"),
        {"chosen": "file_path[0]", "rejected": "file_path[1]"},
        label="human_preference[0]",
        entries={"file_path": range(2, 3)},
    ),
    Preset(
        "SEED-Data-Edit's turns",
        ("source_image", "edit_image1", "instruction1"),
        {
            "target": "|".join(f"edit_image{turn}" for turn in range(1, 10)),
            "prompt": "|".join(f"instruction{turn}" for turn in range(1, 10)),
        },
        turns=True,
    ),
    Preset("ShareGPT-4o-Image", ("input_prompt", "output_image"), {"prompt": "input_prompt"}),
    Preset(
        "InstructPix2Pix",
        ("image_0", "image_1", "edit"),
        {"source": "image_0", "target": "image_1", "prompt": "edit"},
    ),
    Preset(
        "Pick-a-Pic",
        ("jpg_0", "jpg_1", "label_0"),
        {"chosen": "jpg_0", "rejected": "jpg_1"},
        label="label_0",
    ),
    Preset(
        "Pick-a-Pic",
        ("image_0", "image_1", "label_0"),
        {"chosen": "image_0", "rejected": "image_1"},
        label="label_0",
    ),
    Preset(
        "GPT-Image-Edit",
        ("image", "conversations"),
        {
            "source": "image[:-1]",
            "target": "image[-1]",
            "prompt": _QUESTION,
        },
        markup="<image>",
        entries={"image": range(1, 100)},
    ),
    Preset(
        "LLaVA",
        ("image", "conversations"),
        {"target": "image", "prompt": _ANSWER},
        markup="<image>",
        otherwise={"prompt": _QUESTION},
    ),
    Preset(
        "chats",
        ("images", "messages"),
        {"prompt": "messages[role=user][0].content"},
        markup="<image>",
        otherwise={"prompt": "messages[role=assistant][0].content"},
    ),
    Preset(
        "Pico-Banana",
        ("files", "metadata_edit_turn_prompts", "local_input_image"),
        _PICO_TURNS,
        turns=True,
    ),
    Preset(
        "Pico-Banana",
        ("files", "metadata_edit_turn_prompts"),
        _PICO_TURNS | {"source": "files[id=original_input_image].url"},
        turns=True,
    ),
)
# The same for the members of tars, which otherwise keep their names.
TAR_PRESETS = (
    Preset(
        "X2Edit",
        ("1.0.jpg", "2.jpg", "json"),
        {"source": "1.0.jpg", "target": "2.jpg", "prompt": "json:instruction"},
    ),
)
