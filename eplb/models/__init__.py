"""A model's shape, read from its config."""

from eplb.models._experts import ExpertShape, read_experts
from eplb.models._mixers import Mixer
from eplb.models._model import ModelShape, read_model
from eplb.models._quantisation import Bits

__all__ = ["Bits", "ExpertShape", "Mixer", "ModelShape", "read_experts", "read_model"]
