"""warpwire's names for element types, and how other libraries spell them."""

from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy the narrow floats.)
import numpy as np

from warpwire._errors import InvalidArgument

# NumPy, CuPy and torch agree on these. An array of fp4 is one of bytes, with two values in each.
SPELLINGS = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e4m3fnuz": "float8_e4m3fnuz",
    "fp8_e5m2": "float8_e5m2",
    "fp4": "uint8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
}
_NAMES = {spelling: name for name, spelling in SPELLINGS.items()} | {"float4_e2m1fn_x2": "fp4"}


def name_of(native: Any) -> str:
    """warpwire's name for an array's NumPy or torch dtype, or else the library's own."""
    spelling = str(native).removeprefix("torch.")
    return _NAMES.get(spelling, spelling)


def parse(argument: str, dtype: Any) -> str:
    """The name of a dtype that the user gave as a name or as a NumPy or torch object."""
    if isinstance(dtype, str):
        name = dtype
    elif isinstance(dtype, type) and issubclass(dtype, np.generic):
        name = name_of(np.dtype(dtype))
    else:
        name = name_of(getattr(dtype, "dtype", dtype) if isinstance(dtype, type) else dtype)
    if name == "float4_e2m1fn":
        return "fp4"
    if name not in SPELLINGS:
        raise InvalidArgument(f"{argument}={dtype!r} is none of {', '.join(SPELLINGS)}.")
    return name
