"""The runtime in one of vllm-ascend's workers. vllm-ascend routes and counts; its `EplbUpdator` is replaced."""

from typing import Any

from vllm.distributed.parallel_state import get_pp_group
from vllm.utils.network_utils import get_ip

from eplb.core import InvalidArgumentError
from eplb.integrations.plugin import engine_interface, hook, log_through
from eplb.integrations.plugin.runtime import Balancers, RuntimeSettings
from eplb.integrations.vllm_ascend._engine import AscendEngine
from eplb.integrations.vllm_ascend._policy import SWITCH_ON

# The worker's methods that write weights in bulk. After the first kind the model is whole again.
_WHOLE_UPDATES = ("finish_weight_update",)
_PARTIAL_UPDATES = ("start_weight_update", "update_weights")


def _refuse_unsupported(runner: Any, settings: RuntimeSettings) -> None:
    if not getattr(runner, "dynamic_eplb", False):
        raise InvalidArgumentError(
            f"EPLB_PLUGIN=runtime needs vllm-ascend's routing tables. {SWITCH_ON}, on model runner V1. Or unset it."
        )
    config = runner.ascend_config
    for refused, what, instead in (
        (config.eplb_config.expert_map_record_path, "expert_map_record_path", "Use `eplb export` for the map"),
        (config.mix_placement, "mix_placement", "Use EPLB_PLUGIN=1, which only replaces the planner"),
        (settings.dispatch != "static", "EPLB_DISPATCH", "vllm-ascend picks the replicas itself, so unset it"),
    ):
        if refused:
            raise InvalidArgumentError(f"EPLB_PLUGIN=runtime cannot run with {what} in vllm-ascend. {instead}.")


class AscendHooks:
    def __init__(self, worker: Any, engine: tuple[str, str]) -> None:
        log_through("vllm")
        self._worker, self._engine, self._settings = worker, engine, RuntimeSettings.from_environment()
        self._balancers: Balancers | None = None
        self._warm = False
        self._unstepped = False  # a pass has begun that no step has followed yet
        self._phase: str | None = None
        hook(worker, "init_device", after=self._take_over)

    def _take_over(self) -> None:
        """The model runner exists, and no weights are loaded yet."""
        worker = self._worker
        with engine_interface(*self._engine):
            runner = worker.model_runner
            _refuse_unsupported(runner, self._settings)
            updator = runner.eplb_updator
            updator.shutdown()  # its planner's process
            ours = {"warm_up_eplb": self._attach, "forward_before": self._before_pass, "forward_end": self._step}
            for name, method in ours.items():
                getattr(updator, name)  # under a new name, vllm-ascend's own mover would run beside ours
                setattr(updator, name, method)
            hook(runner, "update_eplb_heat_collection_status", after=self._note_phase)
            hook(worker, "compile_or_warm_up_model", before=runner.eplb_warmup, after=self._warmed_up)
            for name in _WHOLE_UPDATES:
                hook(worker, name, before=self._before_update, after=lambda *_, **__: self._release())
            for name in _PARTIAL_UPDATES:
                hook(worker, name, before=self._before_update)
            hook(worker, "sleep", before=self._before_sleep)
            hook(worker, "shutdown", before=self._shut_down)

    def _attach(self) -> None:
        """vllm-ascend calls this before it measures the free memory and captures graphs."""
        runner = self._worker.model_runner
        with engine_interface(*self._engine):
            adaptor, group, stages = runner.eplb_updator.adaptor, runner.eplb_updator.comm_group, get_pp_group()
            kinds = {type(part).__name__ for part in self._worker.get_model().modules()}
            if any("MoE" in kind and "LoRA" in kind for kind in kinds):
                raise InvalidArgumentError(
                    "EPLB_PLUGIN=runtime cannot move the experts' LoRA adapters. Merge them into the model."
                )
            adaptor.buffer_tensor_list.clear()  # a whole layer's experts, which only vllm-ascend's mover needs
            engine = AscendEngine(adaptor, runner.parallel_config.tensor_parallel_size)
            # Trainers' worker extensions call this directly, often once for each tensor.
            for model in (self._worker.get_model(), getattr(runner.drafter, "model", None)):
                if hasattr(model, "load_weights"):
                    hook(model, "load_weights", before=self._before_update)
            if hasattr(runner, "reload_weights"):
                hook(runner, "reload_weights", before=self._before_update)
        self._balancers = Balancers(self._settings, get_ip, engine.device)
        stage = f"-pp{stages.rank_in_group}" if stages.world_size > 1 else ""
        self._balancers.add(engine, group.device_group, suffix=stage)

    def _warmed_up(self) -> None:
        self._warm = True
        self._release()

    def _release(self) -> None:
        if self._balancers and self._warm:
            self._balancers.release()

    def _note_phase(self, num_tokens_padded: int) -> None:
        # vllm-ascend's own test: more tokens than a full batch of decodes has.
        self._phase = "prefill" if num_tokens_padded > self._worker.model_runner.eplb_pd_thresholds else "decode"

    def _before_pass(self) -> None:
        self._step()  # vllm-ascend skips its step after a pooling pass, and when sampling raises
        self._release()
        self._unstepped = True

    def _step(self, eplb_heat_collection_status: bool = True) -> None:
        """An idle rank's dummy pass counts too, since its slots get the other ranks' real tokens."""
        if self._balancers and self._unstepped:
            self._unstepped = False
            self._balancers.step(eplb_heat_collection_status, self._phase)

    def _before_update(self, *_: Any, **__: Any) -> None:
        self._step()
        if self._balancers:
            self._balancers.hold_at_home()

    def _before_sleep(self, level: int = 1) -> None:
        if level > 1:  # the weights are dropped, and whatever loads them next expects the first order
            return self._before_update()
        self._step()
        if self._balancers:
            self._balancers.hold_still()

    def _shut_down(self) -> None:
        if self._balancers:
            self._balancers.close()
