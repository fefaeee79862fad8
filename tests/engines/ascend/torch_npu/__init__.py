"""For tests only: stands in for torch_npu, CANN and HCCL, so that vllm-ascend's own worker serves on a CPU.

Only the environments of `set_up.py` have this folder on their path. SHIM_CHIP is A2, the default, A3 or A5.
"""

from torch_npu import npu, tensors

tensors.install(npu)

from torch_npu import absent, engine, hccl  # noqa: E402
from torch_npu.operations import *  # noqa: E402, F403
from torch_npu.tensors import empty_with_format, get_npu_format, npu_format_cast  # noqa: E402, F401

__version__ = "2.13.0"
hccl.install()
engine.install()


def __getattr__(name):
    return absent.stand_in(__name__, name)
