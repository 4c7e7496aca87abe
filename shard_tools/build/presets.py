"""What published data sets call their columns and folders. Only data: a new set is a new entry."""

from typing import NamedTuple

# In order of preference. A bare `source` or `image` often means something else, so it comes late.
NAMES = {
    "target": (
        "tgt", "target_img", "target_image", "edited_image", "edited_img", "output_images",
        "output_image", "edited_path", "target_path", "target_video", "edited_video", "tgt_img",
        "tgt_image", "tgt_video", "tgt_path", "target", "output_video", "after_image",
        "edited_file", "image_path", "video_path", "video", "image", "jpg", "png", "webp", "mp4",
    ),
    "source": (
        "src", "source_img", "source_image", "original_image", "src_img", "input_images",
        "input_image", "source_path", "original_video", "source_video", "src_image", "src_video",
        "src_path", "control_path", "control_path_0", "control_path_0000", "source",
        "local_input_image", "input_video", "before_image", "conditioning_image", "control_image",
        "control_video", "vace_video",
    ),
    "prompt": (
        "prompt", "instruction", "edit_prompt", "edited_prompt_list", "edit_instruction",
        "prompts", "txt", "caption", "text", "instruct",
    ),
    "mask": ("mask", "mask_img", "mask_image", "mask_path", "mask_video", "vace_video_mask"),
    "key": ("__key__", "key"),
}  # fmt: skip
# These say that a column holds pictures, and not whether they come before the edit or after it.
NEUTRAL_TARGETS = NAMES["target"][NAMES["target"].index("image_path") :]
# In musubi's tables each row has one name of each group.
STAND_INS = (("image_path", "video_path"), ("control_path", "control_path_0", "control_path_0000"))
# Names that folders have, and columns don't.
FOLDER_NAMES = {
    "source": (
        "sources", "source_images", "source_videos", "input", "inputs", "before", "original",
        "originals", "control", "controls", "conditioning_images",
    ),
    "target": (
        "targets", "target_images", "target_videos", "output", "outputs", "after", "edited",
        "edited_images", "edited_videos", "images", "videos",
    ),
    "prompt": ("instructions", "captions"),
    "mask": ("masks",),
}  # fmt: skip
# Words that tell, as a part of any name, on which side of the edit it is.
BEFORE_WORDS = frozenset({
    "src", "source", "input", "in", "before", "original", "orig", "org", "old", "control", "cond",
    "condition", "conditioning",
})  # fmt: skip
# Those that seldom mean anything else.
SOURCE_WORDS = frozenset(
    {"src", "source", "sources", "input", "inputs", "before", "original", "control"}
)
AFTER_WORDS = frozenset(
    {"tgt", "target", "output", "out", "after", "edited", "result", "new", "gt", "generated"}
)
INSTRUCTION_WORDS = frozenset(
    {"edit", "editing", "instruction", "instructions", "instruct", "prompt"}
)
UNDOING_WORDS = frozenset({"inverse", "inverted", "inv", "reverse", "reversed", "undo", "backward"})


class KnownLayout(NamedTuple):
    """The roles in a table that has all of `columns`, where `NAMES` alone would not find them.

    A role is a column or a selector. With `turns`, the target and the prompt are lists, and each
    target is the source of the next. `markup` is a pattern to take out of the prompt.
    """

    name: str
    columns: tuple[str, ...]
    roles: dict[str, str]
    references: tuple[str, ...] = ()
    turns: bool = False
    markup: str | None = None


_PICO_TURNS = {
    "target": "files[id=edit_turn*,final_image].url",
    "prompt": "metadata_edit_turn_prompts",
}
# The first that fits is taken.
LAYOUTS = (
    KnownLayout(
        "AnyEdit", ("image_file", "edited_file"), {"source": "image_file"}, ("visual_input",)
    ),
    KnownLayout("DiffSynth-Studio", ("image", "edit_image"), {"source": "edit_image"}),
    KnownLayout("DiffSynth-Studio", ("image", "kontext_images"), {"source": "kontext_images"}),
    KnownLayout("DiffSynth-Studio", ("video", "vace_video"), {}, ("vace_reference_image",)),
    KnownLayout("HQ-Edit", ("input_image", "output_image", "edit"), {"prompt": "edit"}),
    KnownLayout("ShareGPT-4o-Image", ("input_prompt", "output_image"), {"prompt": "input_prompt"}),
    KnownLayout(
        "GPT-Image-Edit",
        ("image", "conversations"),
        {
            "source": "image[:-1]",
            "target": "image[-1]",
            "prompt": "conversations[from=human,user][0].value",
        },
        markup="<image>",
    ),
    KnownLayout(
        "Pico-Banana",
        ("files", "metadata_edit_turn_prompts", "local_input_image"),
        _PICO_TURNS,
        turns=True,
    ),
    KnownLayout(
        "Pico-Banana",
        ("files", "metadata_edit_turn_prompts"),
        _PICO_TURNS | {"source": "files[id=original_input_image].url"},
        turns=True,
    ),
    KnownLayout("plain", ("image", "edited_image"), {"source": "image"}),
)
# The same for the members of tars.
TAR_LAYOUTS = (
    KnownLayout(
        "X2Edit",
        ("1.0.jpg", "2.jpg", "json"),
        {"source": "1.0.jpg", "target": "2.jpg", "prompt": "json:instruction"},
    ),
)
