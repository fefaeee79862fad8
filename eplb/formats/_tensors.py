"""Files from `torch.save`, as arrays and plain data."""

import io
import pickle
import warnings
from typing import Any

import numpy as np

from eplb.core import FormatError
from eplb.formats._limits import check_unfolded


def read_tensors(data: bytes, unpacked_bytes: int) -> Any:
    import torch

    # A pickle can refer to one list or tensor many times over. Each is visited once, but counts every time.
    sizes: dict[int, int] = {}
    converted: dict[int, Any] = {}

    def size(value: Any) -> int:
        if isinstance(value, torch.Tensor):
            return 1 + value.numel()
        if isinstance(value, str | bytes):
            return 1 + len(value)
        if isinstance(value, dict | list | tuple | set) and id(value) not in sizes:
            sizes[id(value)] = 1 + sum(map(size, [*value, *value.values()] if isinstance(value, dict) else value))
        return sizes.get(id(value), 1)

    def plain(value: Any) -> Any:
        if not isinstance(value, torch.Tensor | dict | list | tuple):
            return value
        if id(value) not in converted:
            if isinstance(value, torch.Tensor):
                result: Any = (value.double() if value.is_floating_point() else value).detach().to_dense().numpy()
            elif isinstance(value, dict):
                result = {key: plain(item) for key, item in value.items()}
            else:
                result = [plain(item) for item in value]
            converted[id(value)] = result
        return converted[id(value)]

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            check_unfolded(size(loaded), unpacked_bytes)
            content = plain(loaded)
    except FormatError:
        raise
    except pickle.UnpicklingError as error:
        raise FormatError(
            "it is a pickle of more than tensors and plain data, and loading it could run code. "
            "Save the counts alone, with torch.save or numpy.save."
        ) from error
    except Exception as error:  # torch raises many kinds for a damaged file
        raise FormatError(f"it is truncated or damaged ({str(error).partition('.')[0]}).") from error
    if not isinstance(content, np.ndarray | dict | list):
        raise FormatError("it holds neither a tensor nor a dict of tensors.")
    return content
