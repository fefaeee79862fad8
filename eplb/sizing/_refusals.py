"""Layouts that an engine does not start with. The rules are those of vLLM 0.33, SGLang 0.5.23 and TensorRT-LLM 1.x."""

from eplb.core import InvalidArgumentError
from eplb.formats import NO_REPLICAS_ON_A2
from eplb.sizing._device import DeviceProfile
from eplb.sizing._parallel import Deployment

_RUNS_ON = {
    "vllm": ("nvidia", "amd"),
    "vllm-ascend": ("huawei",),
    "sglang": ("nvidia", "amd", "huawei"),
    "trtllm": ("nvidia",),
}
# vLLM cuts the experts' FP8 blocks into smaller ones, down to this size, and then uses its Triton kernels.
_VLLM_LEAST_BLOCK = 32


def engines_for(device: DeviceProfile) -> list[str]:
    return [name for name, vendors in _RUNS_ON.items() if device.vendor in vendors] or list(_RUNS_ON)


def check_engine(engine: str | None, device: DeviceProfile) -> None:
    if engine and engine not in (able := engines_for(device)):
        raise InvalidArgumentError(f"--engine {engine} does not run on {device.name}. Choose from {', '.join(able)}.")


def refusal(deployment: Deployment, engine: str | None, spare_slots: int = 0) -> str | None:
    """Why `engine` refuses the layout. For None, only what most engines refuse."""
    parallel = deployment.parallel
    if reason := _split_block(deployment, engine):
        return reason
    if engine and parallel.moe_dp > 1:
        return f"{engine} has no MoE-DP for serving; size one of {parallel.moe_dp} separate instances instead"
    if engine in ("vllm", "vllm-ascend") and parallel.ep > 1 and parallel.moe_tp > 1:
        return f"{engine} spreads experts by EP or by TP over all its devices, not by both"
    replicas = (deployment.least_slots + spare_slots) * parallel.ep > deployment.model.experts
    if replicas and engine == "vllm-ascend" and deployment.device.gathers_tokens and not deployment.settings.ascend.v2:
        return NO_REPLICAS_ON_A2
    if engine == "trtllm" and parallel.tp > 1 and parallel.dp > 1:
        return "trtllm runs attention by TP or by DP over all its devices, not by both"
    return None


def _split_block(deployment: Deployment, engine: str | None) -> str | None:
    """Weights that share a scale must stay on one rank."""
    model, parallel, precision = deployment.model, deployment.parallel, deployment.settings.precision
    block, cuts = model.stored.block, []
    if precision.experts == model.stored.experts:
        least = min(block, _VLLM_LEAST_BLOCK) if engine == "vllm" and precision.experts.weights == 8 else block
        cuts.append(("MoE-TP", parallel.moe_tp, "an expert", model.expert_width, least))
    if precision.dense == model.stored.dense and precision.dense.weights < 16:
        cuts.append(("TP", parallel.tp, "a dense MLP", model.dense_width, block))
        if parallel.ep == 1:  # with EP, engines can keep the shared expert whole
            cuts.append(("TP", parallel.tp, "the shared expert", model.shared_width, block))
    for axis, parts, what, width, size in cuts:
        if parts > 1 and width % (parts * size):
            return (
                f"{axis} {parts} cuts {what} of width {width} into parts of {width / parts:g}, which is no multiple "
                f"of the checkpoint's quantisation block of {block}"
            )
    return None
