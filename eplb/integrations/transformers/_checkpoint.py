"""Loading a transformers checkpoint without the experts that other ranks hold."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from eplb.core import FormatError, InvalidArgumentError

_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InvalidArgumentError(
            "pretrained models need transformers. Install eplb's `hf` extra: pip install '.[hf]' in the checkout."
        ) from error
    return transformers


def empty_model(name: str) -> Any:
    """The model without its weights, on the meta device."""
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except Exception as error:  # transformers and the hub's client raise many kinds
        cause = " ".join(str(error).splitlines()[:2])
        raise InvalidArgumentError(f"cannot load the model {name!r}: {cause} Give a hub id or a folder.") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InvalidArgumentError(f"{name} is of type {config.model_type}, which is not a causal language model.")
    if getattr(config, "quantization_config", None):
        raise InvalidArgumentError(f"{name} is quantised. Load it with transformers, then call parallelize.")
    with torch.device("meta"):
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)


def checkpoint_files(name: str) -> list[str]:
    """The model's safetensors files, downloaded if need be."""
    from transformers.utils import cached_file

    try:
        index = cached_file(name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
        files = set(json.loads(Path(index).read_text())["weight_map"].values()) if index else {"model.safetensors"}
        found = {file: cached_file(name, file) for file in sorted(files)}
    except (OSError, ValueError, KeyError) as error:
        raise FormatError(f"cannot find the safetensors weights of {name!r}: {error}") from error
    if missing := [file for file, path in found.items() if path is None]:
        raise FormatError(f"{name} has no {missing[0]}. Only safetensors checkpoints can be read in part.")
    return [str(path) for path in found.values()]


class _Rows:
    """Some rows of a stacked tensor, read when transformers asks for them."""

    def __init__(self, stacked: Any, rows: list[int]) -> None:
        self._stacked, self._rows = stacked, rows

    def __getitem__(self, index: Any) -> torch.Tensor:
        return torch.cat([self._stacked[row : row + 1] for row in self._rows])[index]


def _own_tensors(files: list[str], experts: int, own: list[int]) -> dict[str, Any]:
    """The checkpoint as it would be if the model had only the experts `own`. Nothing is read yet."""
    tensors = {}
    for path in files:
        try:
            file = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise FormatError(f"cannot read {path}: {error}. Download or save it again.") from error
        for key in file.keys():  # noqa: SIM118
            tensor = file.get_slice(key)
            shape = tensor.get_shape()
            if number := _ONE_EXPERT.search(key):
                if int(number[0]) in own:
                    tensors[_ONE_EXPERT.sub(str(own.index(int(number[0]))), key)] = tensor
            elif shape[:1] == [experts] and (".experts." in key or (len(shape) == 3 and "conv" not in key)):
                tensors[key] = _Rows(tensor, own)
            else:
                tensors[key] = tensor
    return tensors


def load_own_experts(name: str, dtype: torch.dtype | str, shrink: Callable[[nn.Module], tuple[int, list[int]]]) -> Any:
    """`shrink` cuts an empty model's experts down, and returns how many there were and which are left."""
    empty = empty_model(name)
    whole, config = type(empty), empty.config
    experts, own = shrink(empty)

    def build(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        whole.__init__(self, *args, **kwargs)
        shrink(self)

    # transformers finds a class's checkpoint conversions by its name and module, so the subclass keeps both.
    sharded: Any = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
    tensors = _own_tensors(checkpoint_files(name), experts, own)
    try:
        model, found = sharded.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=(config.dtype or torch.float32) if dtype == "auto" else dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # named below
        )
    except RuntimeError as error:
        raise FormatError(f"the weights of {name} do not fit its config.json: {error}") from error
    if wrong := sorted(found["missing_keys"]) + sorted(key for key, *_ in found["mismatched_keys"]):
        raise FormatError(
            f"the weights of {name} do not fit its config.json: {wrong[0]} is missing or of another shape."
        )
    model.__class__ = whole
    with suppress(OSError):  # the file is optional
        model.generation_config = import_transformers().GenerationConfig.from_pretrained(name)
    return model
