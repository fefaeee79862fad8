"""Loading a transformers checkpoint without the experts that other ranks hold."""

import copy
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from eplb.core import FormatError, InvalidArgumentError

_LAST_NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")
_QUANTISATIONS = ("fp8", "mxfp8", "mxfp4")
_EXTRA = "Install eplb's `hf` extra, in an environment without vLLM or SGLang: pip install '.[hf]' in the checkout."


class OwnRows(NamedTuple):
    """What was kept of a tensor `[experts, ...]`."""

    experts: int
    own: list[int]


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InvalidArgumentError(f"pretrained models need transformers. {_EXTRA}") from error
    return transformers


def _class_and_config(name: str) -> tuple[Any, Any]:
    """As `AutoModelForCausalLM` would choose them; the whole vision model where that has no class."""
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except Exception as error:  # transformers and the hub's client raise many kinds
        cause = " ".join(str(error).splitlines()[:2])
        raise InvalidArgumentError(f"cannot load the model {name!r}: {cause} Give a hub id or a folder.") from error
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)
    if kind is None:
        raise InvalidArgumentError(f"{name} is of type {config.model_type}, which is not a causal language model.")
    text = config.get_text_config()
    quantisation = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
    if kind.config_class is type(text):
        text.dtype, config = text.dtype or config.dtype, text
    if quantisation:
        if (method := quantisation.get("quant_method")) not in _QUANTISATIONS:
            raise InvalidArgumentError(
                f"{name} is quantised with {method}, whose experts eplb cannot move. "
                f"Use an unquantised checkpoint, or one in {' or '.join(_QUANTISATIONS)}."
            )
        config.quantization_config = quantisation
    return kind, config


def empty_model(name: str) -> Any:
    """The model without its weights, on the meta device."""
    kind, config = _class_and_config(name)
    with torch.device("meta"):
        return kind(config)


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
    """Some experts of a stored tensor, read when transformers asks for them."""

    def __init__(self, stored: Any, kept: OwnRows, stacked: bool) -> None:
        self._stored, self._own, self._stacked = stored, kept.own, stacked
        self._height = stored.get_shape()[0] // kept.experts
        self.get_dtype = stored.get_dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        parts = [self._stored[expert * self._height : (expert + 1) * self._height] for expert in self._own]
        return (torch.cat(parts) if self._stacked else torch.stack(parts))[index]


def _stored_tensors(files: list[str]) -> dict[str, Any]:
    """Nothing is read yet."""
    tensors: dict[str, Any] = {}
    for path in files:
        try:
            file = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise FormatError(f"cannot read {path}: {error}. Download or save it again.") from error
        tensors |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    return tensors


def _own_tensors(
    stored: dict[str, Any], model: Any, conversions: list[Any], cuts: dict[str, OwnRows]
) -> dict[str, Any]:
    """The checkpoint as it would be if the model had only this rank's experts.

    Checkpoints name their tensors in many ways, so each is known by the parameter that transformers will put it in.
    """
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = copy.deepcopy(conversions)  # they remember what they have matched
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    shared = {source for each in converters if len(each.target_patterns) > 1 for source in each.source_patterns}
    wanted, tensors = model.state_dict(), {}
    for key, tensor in stored.items():
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        kept, shape = cuts.get(target if target in wanted else key), tensor.get_shape()
        if kept is None:
            tensors[key] = tensor
        elif pattern in shared:
            raise InvalidArgumentError(
                f"the checkpoint keeps the experts of several modules in one list, as in {key}, so they cannot be "
                "read in part. Load the model with transformers, then call parallelize."
            )
        elif pattern and "*" in pattern and (numbered := _LAST_NUMBER.fullmatch(key)):
            if (expert := int(numbered[2])) >= kept.experts:
                raise RuntimeError(f"it has {key}, but the model has {kept.experts} experts.")
            if expert in kept.own:
                tensors[f"{numbered[1]}{kept.own.index(expert)}{numbered[3]}"] = tensor
        elif shape[:1] == [kept.experts]:
            tensors[key] = _Rows(tensor, kept, stacked=True)
        elif len(shape) == 2 and shape[0] % kept.experts == 0:  # DBRX's matrices lie end to end
            tensors[key] = _Rows(tensor, kept, stacked=False)
        elif len(shape) > 1:
            # Passed on whole, it could happen to have this rank's number of rows.
            raise RuntimeError(f"{key} has shape {shape}, but the model has {kept.experts} experts.")
        else:
            tensors[key] = tensor
    return tensors


def load_own_experts(
    name: str, dtype: torch.dtype | str, device: torch.device, shrink: Callable[[nn.Module], dict[str, OwnRows]]
) -> Any:
    """`shrink` cuts an empty model's experts down, and returns what is left of each tensor, by its name."""
    whole, config = _class_and_config(name)
    with torch.device("meta"):
        shrink(whole(copy.deepcopy(config)))  # so that a model that cannot be sharded is refused before a download
    checkpoint_files(name)
    options = {}
    if quantisation := getattr(config, "quantization_config", None):
        # transformers has FP8 kernels only for GPUs, and keeps MXFP4 in objects that have no rows to move.
        if device.type != "cuda" or quantisation["quant_method"] == "mxfp4":
            config.quantization_config = {**quantisation, "dequantize": True}
        else:
            options["device_map"] = device

    def fill(model: Any, state_dict: None, files: list[str], settings: Any) -> Any:
        # Cut only now: a quantiser has just put in expert modules of its own, at the config's full size.
        tensors = _own_tensors(_stored_tensors(files), model, settings.weight_mapping, shrink(model))
        return whole._load_pretrained_model(model, tensors, files, settings)  # noqa: SLF001

    # transformers finds a class's checkpoint conversions by its name and module, so the subclass keeps both.
    members = {"_load_pretrained_model": staticmethod(fill), "__module__": whole.__module__}
    sharded: Any = type(whole.__name__, (whole,), members)
    try:
        model, found = sharded.from_pretrained(
            name,
            config=config,
            dtype=(config.dtype or torch.float32) if dtype == "auto" else dtype,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # named below
            **options,
        )
    except ImportError as error:
        raise InvalidArgumentError(f"cannot load {name}: {error}. {_EXTRA}") from error
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise FormatError(f"the weights of {name} do not fit its config.json: {error}") from error
    if wrong := sorted(found["missing_keys"]) + sorted(key for key, *_ in found["mismatched_keys"]):
        raise FormatError(
            f"the weights of {name} do not fit its config.json: {wrong[0]} is missing or of another shape."
        )
    model.__class__ = whole
    return model
