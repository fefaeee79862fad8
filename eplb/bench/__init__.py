"""Private: the measurements behind `eplb bench`."""

from eplb.bench._transfer import OWN_BACKENDS, Benchmark, RankPlaces, choose_backends
from eplb.bench._transfer_shape import Shape

__all__ = ["OWN_BACKENDS", "Benchmark", "RankPlaces", "Shape", "choose_backends"]
