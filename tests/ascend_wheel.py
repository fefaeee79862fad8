"""vllm-ascend's balancer, imported from its wheel."""

import sys
from contextlib import contextmanager
from unittest import mock

from engine_wheels import importing

_REAL = ("vllm_ascend.eplb", "vllm_ascend.ascend_config", "vllm_ascend.quantization.quant_type")


@contextmanager
def importing_ascend():
    with importing("vllm_ascend", _REAL, ["vllm", "torch_npu"]):
        # Its one policy that needs numba, which cannot keep a cache for a module inside a wheel.
        sys.modules["vllm_ascend.eplb.core.policy.policy_flashlb"] = mock.Mock(FlashLB=object)
        yield
