"""Sends the NumPy arrays that DLPack cannot describe (dates, strings, records) as plain bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def reduce_array(array: NDArray[Any]) -> Any:
    if array.dtype.hasobject or not array.nbytes:
        return NotImplemented
    transposed = array.flags.f_contiguous and not array.flags.c_contiguous
    dense = np.ascontiguousarray(array.T if transposed else array)
    data = dense.reshape(-1).view(np.uint8)
    return _rebuild, (data, array.dtype, array.shape, transposed)


def _rebuild(
    data: NDArray[np.uint8], dtype: np.dtype[Any], shape: tuple[int, ...], transposed: bool
) -> NDArray[Any]:
    return data.view(dtype).reshape(shape, order="F" if transposed else "C")
