"""The runtime in one of vLLM's workers. vLLM routes and counts; its balancing step is replaced."""

import logging
from typing import Any

from vllm.distributed import parallel_state
from vllm.utils.network_utils import get_ip

from eplb.core import InvalidArgumentError
from eplb.integrations.plugin import engine_interface, hook, log_through
from eplb.integrations.plugin.runtime import Balancers, RuntimeSettings
from eplb.integrations.vllm._engine import VllmEngine

log = logging.getLogger("eplb.plugin")

# The worker's methods that read or write weights in bulk. After the first kind the model is whole again.
_WHOLE_UPDATES = ("reload_weights", "finish_weight_update")
_PARTIAL_UPDATES = ("start_weight_update", "start_draft_weight_update", "update_weights", "reset_weights")
_READS = ("save_sharded_state", "save_tensorized_model", "compute_weight_checksums")


def _refuse_unsupported(config: Any) -> None:
    parallel = config.parallel_config
    if not parallel.enable_eplb:
        raise InvalidArgumentError(
            "EPLB_PLUGIN=runtime needs vLLM's routing tables. Add --enable-expert-parallel --enable-eplb, or unset it."
        )
    for enabled, flag in (
        (parallel.enable_elastic_ep, "--enable-elastic-ep"),
        (parallel.enable_fault_tolerance, "--enable-fault-tolerance"),
    ):
        if enabled:
            raise InvalidArgumentError(
                f"EPLB_PLUGIN=runtime cannot run with {flag}: vLLM then changes its ranks and moves experts by itself. "
                "Drop the flag, or use EPLB_PLUGIN=1, which only replaces the planner."
            )


def _phase(scheduled: Any) -> str:
    """A batch is a prefill if any request gets more than one token and its drafts."""
    drafts = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
    beyond_decode = scheduled.total_num_scheduled_tokens - drafts - len(scheduled.num_scheduled_tokens)
    return "prefill" if beyond_decode > 0 else "decode"


class WorkerHooks:
    """Hooks go on the worker object, since each platform's class overrides other methods."""

    _balancers: Balancers

    def __init__(self, worker: Any, engine: tuple[str, str]) -> None:
        log_through("vllm")
        _refuse_unsupported(worker.vllm_config)
        self._worker, self._engine, self._settings = worker, engine, RuntimeSettings.from_environment()
        self._warm = False
        self._counts = True
        self._unstepped: str | None = None  # the phase of a pass that no step has followed yet
        # vLLM's own mover never runs, so it gets no thread and the communicator that needs nothing.
        theirs = worker.vllm_config.parallel_config.eplb_config
        theirs.use_async, theirs.communicator = False, "torch_gloo"
        hook(worker, "load_model", after=lambda **_: self._attach())

    def _attach(self) -> None:
        with engine_interface(*self._engine):
            state = self._worker.model_runner.eplb_state
            engines = self._engines(state)
            group, stages = parallel_state.get_ep_group(), parallel_state.get_pp_group()
            nodes = max(parallel_state.get_node_count() // stages.world_size, 1)
            self._hook_worker()
        state.step = self._step
        self._balancers = Balancers(self._settings, get_ip)
        stage = f"-pp{stages.rank_in_group}" if stages.world_size > 1 else ""
        for model_state, engine in zip(state.model_states.values(), engines, strict=True):
            model_state.expert_buffer.clear()  # a whole layer's experts, which only vLLM's mover needs
            self._balancers.add(
                engine,
                group.cpu_group if engine.device.type == "cpu" else group.device_group,
                suffix=stage + ("-draft" if model_state.model_name.endswith("(draft)") else ""),
                nodes=nodes,
                groups=model_state.model.num_expert_groups or 1,
            )

    def _engines(self, state: Any) -> list[VllmEngine]:
        model = self._worker.get_model()
        models = [] if state is None else list(state.model_states.values())
        if all(each.model_name.endswith("(draft)") for each in models) or state.should_record_tensor is None:
            raise InvalidArgumentError(
                f"vLLM's {type(model).__name__} has no experts that can be moved. If it is an MoE model, try "
                "--model-impl transformers. Otherwise drop --enable-eplb and unset EPLB_PLUGIN."
            )
        if any("MoE" in name and "LoRA" in name for name in {type(part).__name__ for part in model.modules()}):
            raise InvalidArgumentError(
                "EPLB_PLUGIN=runtime cannot run with LoRA on the experts: the adapters would not move with them. "
                "Leave the experts out of --lora-target-modules, or merge the adapter into the model."
            )
        parallel, group = self._worker.vllm_config.parallel_config, parallel_state.get_ep_group()
        mode = "ag" if parallel.data_parallel_size == 1 else "a2a"
        # Without sequence parallelism the tensor-parallel ranks of a replica all count the same tokens.
        shares_tokens = not models[-1].model.moe_layers[0].moe_config.is_sequence_parallel
        self._counts = mode == "ag" or not shares_tokens or parallel_state.get_tp_group().rank_in_group == 0
        return [VllmEngine(state, each, mode, group.rank_in_group, group.world_size) for each in models]

    def _hook_worker(self) -> None:
        worker = self._worker
        hook(worker, "compile_or_warm_up_model", after=self._warmed_up)
        hook(worker, "execute_model", before=self._before_batch)
        hook(worker, "execute_dummy_batch", before=self._before_pass)
        for name in (*_WHOLE_UPDATES, *_READS):
            hook(worker, name, before=self._before_update, after=lambda *_, **__: self._before_pass())
        for name in _PARTIAL_UPDATES:
            hook(worker, name, before=self._before_update)
        # Trainers' worker extensions call this directly, often once for each tensor.
        for model in filter(lambda model: model is not None, (worker.get_model(), worker.get_draft_model())):
            hook(model, "load_weights", before=self._before_update)
        hook(worker, "sleep", before=self._before_sleep)
        hook(worker, "discard", before=lambda tags: self._before_sleep(2 if "weights" in tags else 1))
        hook(worker, "checkpoint_prepare", before=self._before_sleep)
        hook(worker, "shutdown", before=self._shut_down)

    def _warmed_up(self) -> None:
        self._warm = True
        self._balancers.release()

    def _step(self, is_dummy: bool = False, is_profile: bool = False, log_stats: bool = False) -> None:
        phase, self._unstepped = self._unstepped, None
        self._balancers.step(self._counts and not is_dummy, None if is_dummy else phase)

    def _catch_up(self) -> None:
        # vLLM skips its step after a pooling pass, on a pipeline's earlier stages, and when sampling raises.
        if self._unstepped:
            self._step()

    def _before_pass(self) -> None:
        self._catch_up()
        if self._warm:
            self._balancers.release()

    def _before_batch(self, scheduler_output: Any) -> None:
        if scheduler_output.total_num_scheduled_tokens and self._warm:
            self._before_pass()
            self._unstepped = _phase(scheduler_output)

    def _before_update(self, *_: Any, **__: Any) -> None:
        self._catch_up()
        self._balancers.hold_at_home()

    def _before_sleep(self, level: int = 1) -> None:
        self._catch_up()
        # From level 2 on the weights are dropped, and whatever loads them next expects the first order.
        (self._balancers.hold_still if level < 2 else self._balancers.hold_at_home)()

    def _shut_down(self) -> None:
        if balancers := getattr(self, "_balancers", None):
            balancers.close()
