"""The runtime in one of SGLang's model runners. SGLang routes and counts; its balancing step is replaced."""

from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation, get_global_expert_location_metadata
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from eplb.core import InvalidArgumentError
from eplb.integrations.plugin import engine_interface, hook
from eplb.integrations.plugin.runtime import Balancers, RuntimeSettings
from eplb.integrations.sglang._algorithm import SGLANG
from eplb.integrations.sglang._engine import SglangEngine

# Requests that read or write weights in bulk. After the first kind the model is whole again.
_WHOLE_UPDATES = ("update_weights_from_disk", "update_weights_from_ipc", "end_weight_update")
_OTHER_UPDATES = (
    *("begin_weight_update", "update_weights_from_tensor", "update_weights_from_distributed"),
    *("check_weights", "save_sharded_model", "save_remote_model", "release_memory_occupation"),
)
_PLANNER_ALONE = "Drop it, or use EPLB_PLUGIN=1, which only replaces the planner."


def refuse_unsupported() -> None:
    """Before the weights are loaded, which can take long."""
    moe, parallel = context.get_exec().moe, context.get_parallel()
    if not moe.enable_eplb:
        raise InvalidArgumentError("EPLB_PLUGIN=runtime needs SGLang's routing tables. Add --enable-eplb, or unset it.")
    if RuntimeSettings.from_environment().dispatch != "static":
        raise InvalidArgumentError("EPLB_DISPATCH is for vLLM. In SGLang, choose with --ep-dispatch-algorithm.")
    mode = moe.expert_distribution_recorder_mode
    for refused, what, why in (
        (moe.elastic_ep_backend is not None, "--elastic-ep-backend", "SGLang then moves experts by itself"),
        (moe.ep_dispatch_algorithm == "lp", "--ep-dispatch-algorithm lp", "its solver is built anew for each layout"),
        (mode in ("per_token", "stat_approx"), f"--expert-distribution-recorder-mode {mode}", "it counts on the host"),
        (parallel.moe_ep_size != parallel.tp_size, "an --ep below --tp", "each expert is then spread over ranks"),
    ):
        if refused:
            raise InvalidArgumentError(f"EPLB_PLUGIN=runtime cannot run with {what}: {why}. {_PLANNER_ALONE}")


def _host_address() -> str:
    from sglang.srt.utils.network import get_local_ip_auto

    return str(get_local_ip_auto())


class RunnerHooks:
    def __init__(self, runner: Any) -> None:
        with engine_interface(*SGLANG):
            parallel, self._recorder = context.get_parallel(), get_global_expert_distribution_recorder()
            nodes = max(parallel.nnodes // parallel.pp_size, 1)
            engine = self._engine(runner, parallel.moe_ep_rank, nodes)
            group = parallel.moe_ep_group.device_group
            groups = ModelConfigForExpertLocation.from_model_config(runner.model_config).num_groups or 1
            # Replicas of plain data parallelism are engines of their own, which may share one scheduler.
            suffix = f"-dp{parallel.dp_rank}" if parallel.dp_size > 1 and parallel.attn_dp_size == 1 else ""
            suffix += f"-pp{parallel.pp_rank}" if parallel.pp_size > 1 else ""
            # The requests of SGLang's own warm-up: None until they have come, which they do first.
            self._warm_up: set[str] | None = set() if context.get_serving().skip_server_warmup else None
            self._hook(runner)
        self._counts, self._phase = False, "decode"
        self._balancers = Balancers(RuntimeSettings.from_environment(), _host_address, engine.device)
        self._balancers.add(engine, group, suffix=suffix, nodes=nodes, groups=groups)

    def _engine(self, runner: Any, rank: int, nodes: int) -> SglangEngine:
        weights = getattr(runner.model, "routed_experts_weights_of_layer", None)
        if weights is None or not weights.keys():
            raise InvalidArgumentError(
                f"SGLang's {type(runner.model).__name__} does not list its experts' weights, so they cannot be moved. "
                "Drop --enable-eplb and unset EPLB_PLUGIN."
            )
        # SGLang offers no other way to a pass's counts that does not copy them.
        counters = self._recorder._single_pass_gatherers["primary"]._data  # noqa: SLF001
        mode = "ag" if context.get_exec().moe.moe_a2a_backend == "none" else "a2a"
        return SglangEngine(get_global_expert_location_metadata(), weights, counters, mode=mode, rank=rank, nodes=nodes)

    def _hook(self, runner: Any) -> None:
        hook(runner, "forward", before=self._before_pass)
        hook(runner.model, "load_weights", before=self._before_update)
        for name in _WHOLE_UPDATES:
            hook(SchedulerWeightUpdaterManager, name, before=self._before_update, after=self._after_update)
        for name in _OTHER_UPDATES:
            hook(SchedulerWeightUpdaterManager, name, before=self._before_update)
        if not callable(runner.eplb_manager.on_forward_pass_end):
            raise TypeError("EPLBManager.on_forward_pass_end is not a method")
        runner.eplb_manager.on_forward_pass_end = self._step

    def _before_pass(self, forward_batch: Any, *_: Any, **__: Any) -> None:
        self._balancers.begin_pass()
        requests = forward_batch.rids or ()
        if self._warm_up is None and requests:
            self._warm_up = set(requests)
        # A rank without requests of its own may still count those of the others.
        self._counts = self._warm_up is not None and (not requests or any(map(self._is_traffic, requests)))
        prefills = forward_batch.is_extend_in_batch or forward_batch.forward_mode.is_extend_without_speculative()
        self._phase = "prefill" if prefills else "decode"

    def _is_traffic(self, request: str) -> bool:
        return not request.startswith(HEALTH_CHECK_RID_PREFIX) and request not in (self._warm_up or ())

    def _step(self) -> None:
        self._balancers.step(self._counts and self._recorder.recording, self._phase)

    def _before_update(self, *_: Any, **__: Any) -> None:
        self._balancers.hold_at_home()

    def _after_update(self, *_: Any, **__: Any) -> None:
        self._balancers.release()
