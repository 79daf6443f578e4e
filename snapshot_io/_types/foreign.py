"""Values that offer an array. Each is taken only if that array says all that the value does."""

import datetime
from typing import Any

import numpy as np

from snapshot_io._errors import Misfit
from snapshot_io._types import dtypes
from snapshot_io._types.dtypes import Array
from snapshot_io._types.libraries import is_from
from snapshot_io._types.scalars import TIME_OF_DAY
from snapshot_io._types.tables import from_tabular

_INTERFACE = "__array_interface__"
_AS_SPARSE = "It is stored as a Sparse, and an array is needed here. Make it dense"
_AS_RAGGED = "It is stored as a Ragged, and an array is needed here. Pad it"
# The modes whose channels anyone would guess from the array's shape. The 16-bit ones have ";16" and more after "I".
_PLAIN_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "F")
_EXIF_ORIENTATION = 0x0112
_MPO_ENTRIES = 0xB002


def offers_array(value: Any) -> bool:
    # An image's interface is a property that copies the pixels, so the class is asked first.
    return hasattr(value, "__array__") or hasattr(type(value), _INTERFACE) or hasattr(value, _INTERFACE)


def refuse_if_known(value: Any) -> None:
    """Raise Misfit, with advice, for the values of well-known libraries that offer no array."""
    if is_from("scipy.sparse", value, "sparray", "spmatrix"):
        raise Misfit(f"got scipy's {type(value).__name__}. {_AS_SPARSE}")
    if is_from("tensorflow", value, "SparseTensor"):
        raise Misfit(f"got TensorFlow's SparseTensor. {_AS_SPARSE}")
    if is_from("tensorflow", value, "RaggedTensor"):
        raise Misfit(f"got TensorFlow's RaggedTensor. {_AS_RAGGED}")
    if isinstance(value, datetime.time):
        raise Misfit(f"got the time {value}. {TIME_OF_DAY}")
    if is_from("pyarrow", value, "Scalar"):
        raise Misfit(f"got Arrow's {type(value).__name__}. Convert it with as_py(), or its array with to_pylist()")


def from_array_like(value: Any) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return _unmasked(value)
    try:
        if is_from("torch", value, "Tensor"):
            return _from_torch(value)
        if is_from("PIL.Image", value, "Image"):
            return _from_image(value)
        if (array := from_tabular(value)) is not None:
            return array
        array = _unmasked(np.asanyarray(value.detach() if hasattr(value, "detach") else value))
        # TensorFlow's __array__ gives a string as fixed-width bytes, which drop NULs at the end.
        return np.array(value.numpy(), object) if array.dtype.kind == "S" and hasattr(value, "numpy") else array
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise Misfit(f"got {type(value).__name__}, which gives no array: {error}") from error


def _unmasked(array: Any) -> Array:
    # Structured arrays are refused for their dtype.
    if hasattr(array, "mask") and not array.dtype.names and np.any(array.mask):
        raise Misfit("got a masked array, whose mask one array would lose. Fill its gaps first")
    return np.asarray(array)


def _from_image(image: Any) -> Array:
    if image.mode.partition(";")[0] not in _PLAIN_MODES:
        lost, kept = ("palette", "indices, as in a mask") if image.mode in ("P", "PA") else ("colour space", "channels")
        raise Misfit(
            f'got an image of mode {image.mode}, whose {lost} an array would lose. Pass image.convert("RGB") or "RGBA" '
            f"for the colours, or np.asarray(image) for the {kept}"
        )
    if _has_further_pages(image):
        raise Misfit(
            f"got an image with {image.n_frames} pages or frames, and an array would keep only the first. Pass "
            "PIL.ImageSequence.all_frames(image) for all of them, or image.copy() for the current one"
        )
    # Pillow turns a TIFF as it loads it. An image that was made in memory has no EXIF data to look for.
    may_need_turning = image.format != "TIFF" and (image.format or image.info)
    if may_need_turning and image.getexif().get(_EXIF_ORIENTATION) in range(2, 9):
        # An image that was made from another keeps the tag, even if its maker has turned it.
        if image.format is None:
            raise Misfit(
                "got an edited image whose EXIF data says to turn it, which may have been done. Call "
                "PIL.ImageOps.exif_transpose(image) right after opening it, or pass np.asarray(image) as it is"
            )
        from PIL import ImageOps

        image = ImageOps.exif_transpose(image)
    return np.asarray(image)


def _has_further_pages(image: Any) -> bool:
    if not getattr(image, "is_animated", False):
        return False
    # Many cameras add previews to a JPEG.
    others = image.mpinfo[_MPO_ENTRIES][1:] if image.format == "MPO" else None
    return others is None or not all("Thumbnail" in entry["Attribute"]["MPType"] for entry in others)


def _from_torch(tensor: Any) -> Array:
    import torch

    if tensor.is_nested:
        raise Misfit(f"got a nested tensor. {_AS_RAGGED}")
    if tensor.layout != torch.strided:
        raise Misfit(f"got a tensor with the layout {tensor.layout}. {_AS_SPARSE}")
    if tensor.is_quantized:
        raise Misfit("got a quantized tensor. Pass dequantize(), or int_repr() with the scale and the zero point")
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat16", "float8")):
        return np.asarray(tensor.numpy())
    bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
    return np.asarray(bits).view(dtypes.from_name(name))
