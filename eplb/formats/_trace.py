"""A load, with what its file says or leaves open."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eplb.core import FormatError, InvalidArgumentError, ModelShape
from eplb.formats._source import check_shape

MAX_LAYERS = 4096
MAX_EXPERTS = 65536


@dataclass(frozen=True, eq=False)
class Trace:
    counts: np.ndarray  # [steps, layers, experts], dense layers included
    notes: tuple[str, ...] = ()  # what had to be assumed
    pass_ids: np.ndarray | None = None  # [steps], when other ranks' files may add to these forward passes
    phases: np.ndarray | None = None  # [steps]: positions in PHASES, where the file tells them
    weights: np.ndarray | None = None  # [steps]: how many served steps each stands for, where the file is a sample

    @property
    def dense_layers(self) -> int:
        return int(self.counts.any(axis=(0, 2)).argmax())


def check_dimensions(shape: tuple[int, ...]) -> None:
    check_shape(shape)
    if shape[1] > MAX_LAYERS or shape[2] > MAX_EXPERTS:
        raise FormatError(
            f"it is too large: {shape[1]} layers of {shape[2]} experts is past the limit of {MAX_LAYERS} layers and "
            f"{MAX_EXPERTS} experts. Check its ids and the order of its axes."
        )


def zero_load(steps: int, layers: int, largest_id: int, experts: int | None = None) -> np.ndarray:
    """Room for the counts of a file that numbers its experts up to `largest_id`."""
    if experts is not None and largest_id >= experts:
        raise FormatError(f"it names expert {largest_id}, but the experts are 0 to {experts - 1}.")
    shape = (int(steps), int(layers), experts or int(largest_id) + 1)
    check_dimensions(shape)
    return np.zeros(shape)


def guessed_experts(experts: int) -> str:
    return f"The file does not say how many experts there are; its ids suggest {experts}. If not, give --experts."


def join(traces: Sequence[Trace], names: Sequence[object]) -> Trace:
    """One trace after another; or added up pass by pass, when each is one rank's share."""
    if len(traces) == 1:
        return traces[0]
    _, layers, experts = max((trace.counts.shape for trace in traces), key=lambda shape: shape[1])
    dense_layers = min(trace.dense_layers for trace in traces if trace.counts.shape[1] == layers)
    for trace, name in zip(traces, names, strict=True):
        if trace.counts.shape[2] != experts or trace.counts.shape[1] not in (layers, layers - dense_layers):
            raise FormatError(
                f"{name} has {trace.counts.shape[1]} layers of {trace.counts.shape[2]} experts, but another load has "
                f"{layers} of {experts}. Give loads of one model."
            )
    check_shape((sum(len(trace.counts) for trace in traces), layers, experts))
    counts = np.concatenate([np.pad(t.counts, [(0, 0), (layers - t.counts.shape[1], 0), (0, 0)]) for t in traces])
    shares = [trace.pass_ids for trace in traces if trace.pass_ids is not None]
    if len(shares) == len(traces):
        counts, pass_ids = add_by_pass(counts, np.concatenate(shares))
        return Trace(counts, (), pass_ids)
    return Trace(counts, tuple(dict.fromkeys(note for trace in traces for note in trace.notes)))


def add_by_pass(counts: np.ndarray, pass_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(pass_ids, kind="stable")
    distinct, starts = np.unique(pass_ids[order], return_index=True)
    return np.add.reduceat(counts[order], starts), distinct


def moe_layers(
    trace: Trace, dense_layers: int | None = None, model: ModelShape | None = None
) -> tuple[np.ndarray, tuple[int, ...]]:
    """The counts of the MoE layers alone, and each one's position among the model's layers."""
    _, layers, experts = trace.counts.shape
    leading = trace.dense_layers
    if model is None:
        first = leading if dense_layers is None else dense_layers
        if first > leading > 0:
            raise InvalidArgumentError(f"--dense-layers is {first}, but layer {leading} of the load has tokens.")
        counts = trace.counts[:, min(first, leading) :]
        return counts, tuple(range(first, first + counts.shape[1]))
    if experts == model.experts:
        if layers == model.moe_layers:
            return trace.counts, model.moe_layer_ids
        # One layer more than the model's is its draft (MTP) layer.
        ids = (*model.moe_layer_ids, *range(model.layers, layers))
        if model.moe_layer_ids[-1] < layers <= model.layers + 1 and not np.delete(trace.counts, ids, axis=1).any():
            return trace.counts[:, ids], ids
    raise InvalidArgumentError(
        f"the load has {layers - leading} MoE layers of {experts} experts, but {model.name} has {model.moe_layers} of "
        f"{model.experts}. Give the model that the load was recorded from."
    )
