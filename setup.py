"""The optional C extensions. Everything else is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

KERNEL, DECODERS = "wdsloader/media/resample/kernel", "wdsloader/media/image/native"

# One build serves every Python from 3.11 on, but for free-threaded ones, which have no limited API.
IS_LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")
LIMITED_MACROS = [
    ("Py_LIMITED_API", "0x030B0000"),
    # Headers from 3.13 on no longer choose this variant, which 3.11 and 3.12 need for "y#".
    ("PyArg_ParseTuple", "_PyArg_ParseTuple_SizeT"),
]


def extension(name: str, sources: str, *libraries: str) -> Extension:
    return Extension(
        f"wdsloader.media.{name}",
        sources=sorted(glob(sources)),
        depends=sorted(glob(f"{KERNEL}/*.h") + glob(f"{DECODERS}/*.h")),
        define_macros=LIMITED_MACROS if IS_LIMITED else [],
        # Fused multiply-adds would make the weights differ between processors.
        extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
        libraries=list(libraries),
        py_limited_api=IS_LIMITED,
        # Without a compiler or a library the install succeeds, and a slower path does that work.
        optional=True,
    )


setup(
    ext_modules=[
        extension("resample._kernel", f"{KERNEL}/*.c", "m"),
        extension("image._jpeg", f"{DECODERS}/jpeg_module.c", "jpeg"),
        extension("image._png", f"{DECODERS}/png_module.c"),
        extension("_finite", "wdsloader/media/finite_module.c"),
        extension("image._webp", f"{DECODERS}/webp_module.c", "webp", "webpdemux"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_LIMITED else {},
)
