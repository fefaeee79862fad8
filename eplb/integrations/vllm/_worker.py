"""The runtime in one of vLLM's workers. vLLM routes and counts; its balancing step is replaced."""

from typing import Any, NamedTuple

from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.utils.network_utils import get_ip

from eplb.core import InvalidArgumentError
from eplb.integrations.plugin import check_parameters, engine_interface, hook, log_through
from eplb.integrations.plugin.runtime import Balancers, RuntimeSettings
from eplb.integrations.vllm._engine import VllmEngine, layout_of
from eplb.integrations.vllm._level import route_with
from eplb.worker.native import Router

# The worker's methods that read or write weights in bulk. After the first kind the model is whole again.
_WHOLE_UPDATES = ("reload_weights", "finish_weight_update")
_PARTIAL_UPDATES = ("start_weight_update", "start_draft_weight_update", "update_weights", "reset_weights")
_READS = ("save_sharded_state", "save_tensorized_model", "compute_weight_checksums")


class _ForwardPass(NamedTuple):
    counts: bool
    phase: str | None


_DUMMY = _ForwardPass(False, None)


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


def _is_draft(model_state: Any) -> bool:
    return bool(model_state.model_name.endswith("(draft)"))


def _refuse_model(model: Any, state: Any) -> None:
    if state is None or all(map(_is_draft, state.model_states.values())) or state.should_record_tensor is None:
        raise InvalidArgumentError(
            f"vLLM's {type(model).__name__} has no experts that can be moved. If it is an MoE model, try "
            "--model-impl transformers. Otherwise drop --enable-eplb and unset EPLB_PLUGIN."
        )
    if any("MoE" in name and "LoRA" in name for name in {type(part).__name__ for part in model.modules()}):
        raise InvalidArgumentError(
            "EPLB_PLUGIN=runtime cannot run with LoRA on the experts: the adapters would not move with them. "
            "Leave the experts out of --lora-target-modules, or merge the adapter into the model."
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
        self._unstepped: _ForwardPass | None = None  # a pass that no step has followed yet
        # vLLM's own mover never runs, so it gets no thread and the communicator that needs nothing.
        theirs = worker.vllm_config.parallel_config.eplb_config
        theirs.use_async, theirs.communicator = False, "torch_gloo"
        hook(worker, "load_model", after=lambda **_: self._attach())

    def _attach(self) -> None:
        with engine_interface(*self._engine):
            state = self._worker.model_runner.eplb_state
            _refuse_model(self._worker.get_model(), state)
            group, stages = parallel_state.get_ep_group(), parallel_state.get_pp_group()
            nodes = max(parallel_state.get_node_count() // stages.world_size, 1)
            self._hook_worker()
            check_parameters(state.step, "is_dummy", "is_profile", "log_stats")
            device = next(iter(state.model_states.values())).expert_load_pass.device
        state.step = self._step
        self._balancers = Balancers(self._settings, get_ip, device)
        stage = f"-pp{stages.rank_in_group}" if stages.world_size > 1 else ""
        for model_state in state.model_states.values():
            with engine_interface(*self._engine):
                engine = self._make_engine(state, model_state, group.rank_in_group, group.world_size)
                model_state.expert_buffer.clear()  # a whole layer's experts, which only vLLM's mover needs
            self._balancers.add(
                engine,
                group.cpu_group if engine.device.type == "cpu" else group.device_group,
                suffix=stage + "-draft" * _is_draft(model_state),
                nodes=nodes,
                groups=model_state.model.num_expert_groups or 1,
            )

    def _make_engine(self, state: Any, model_state: Any, rank: int, ranks: int) -> VllmEngine:
        parallel, layers = self._worker.vllm_config.parallel_config, model_state.model.moe_layers
        mode = "ag" if parallel.data_parallel_size == 1 else "a2a"
        # Without sequence parallelism, a replica's tensor-parallel ranks all route and count the same tokens.
        shared = parallel.tensor_parallel_size > 1 and not layers[0].moe_config.is_sequence_parallel
        if mode == "a2a" and shared and not _is_draft(model_state):
            self._counts = parallel_state.get_tp_group().rank_in_group == 0
        routers = []
        if self._settings.dispatch == "level":
            # Ranks that route the same token must choose the same replica for it.
            alone = mode == "a2a" and not shared and not any(layer.do_naive_dispatch_combine for layer in layers)
            counters, experts = model_state.expert_load_pass, model_state.model.num_logical_experts
            options = "a2a" if alone else "ag", counters.device, "level", self._balancers.wake_cost
            routers = [Router(held, experts, rank, *options) for held in layout_of(model_state, ranks)]
            route_with(base_router, routers, counters)
        return VllmEngine(state, model_state, mode, rank, ranks, routers)

    def _hook_worker(self) -> None:
        worker = self._worker
        hook(worker, "compile_or_warm_up_model", after=self._warmed_up)
        hook(worker, "execute_model", before=self._before_batch)
        hook(worker, "execute_dummy_batch", before=lambda: self._before_pass(_DUMMY))
        for name in (*_WHOLE_UPDATES, *_READS):
            hook(worker, name, before=self._before_update, after=self._after_update)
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
        if not self._warm:
            return
        if self._unstepped is None:  # the runner made a dummy pass by itself
            self._balancers.begin_pass()
        ended, self._unstepped = self._unstepped or _DUMMY, None
        self._balancers.step(*ended)

    def _catch_up(self) -> None:
        # vLLM skips its step after a pooling pass, on a pipeline's earlier stages, and when sampling raises.
        if self._unstepped is not None:
            self._step()

    def _before_pass(self, coming: _ForwardPass) -> None:
        if self._warm:
            self._catch_up()
            self._balancers.begin_pass()
            self._unstepped = coming

    def _before_batch(self, scheduler_output: Any) -> None:
        if scheduler_output.total_num_scheduled_tokens:
            self._before_pass(_ForwardPass(self._counts, _phase(scheduler_output)))

    def _after_update(self, *_: Any, **__: Any) -> None:
        if self._warm:
            self._balancers.release()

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
