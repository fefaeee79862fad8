"""One rank of vllm-ascend on the stand-in NPU: its own balancer classes, under a small worker and model runner.

    ascend_rank.py FORM QUANTISATION POLICY_TYPE

The worker and the runner make the calls that `NPUWorker` and `NPUModelRunner` make, in the same order. Every pass is
compared with the unsharded experts. The rank prints what it saw as JSON.
"""

import faulthandler
import json
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from multiprocessing import Manager
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))
import python_npu
import stand_in_npu
from ascend_wheel import importing_ascend

LAYERS, EXPERTS, HIDDEN, TOKENS = 2, 8, 4, 256


def checkpoint(seed):
    """Two matrices and two vectors for each expert."""
    random = torch.Generator().manual_seed(seed)
    shapes = [(HIDDEN, HIDDEN)] * 2 + [(HIDDEN,)] * 2
    return [[torch.randn(EXPERTS, *shape, generator=random) for shape in shapes] for _ in range(LAYERS)]


def compute(rows, chosen, w13, w2, first, second):
    return (torch.tanh(rows[:, None] @ w13[chosen] + first[chosen, None]) @ w2[chosen])[:, 0] + second[chosen]


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


class Layer(nn.Module):
    """As `AscendFusedMoE`. W8A8 keeps a FRACTAL_NZ tensor for each slot, and the unquantised form stacks them."""

    def __init__(self, config, index, quantised):
        super().__init__()
        self.ep_rank, ranks = dist.get_rank(), dist.get_world_size()
        moe = SimpleNamespace(num_experts=EXPERTS, ep_size=ranks, ep_rank=self.ep_rank)
        placed = import_module("vllm_ascend.eplb.core.eplb_utils").init_eplb_config(config, index, moe, tp_size=ranks)
        self.global_expert_map, self._expert_map, self.log2phy, redundant = placed
        slots = self.local_num_experts = (EXPERTS + redundant) // ranks
        self.multi_stage, self.passes = config.eplb_policy_type == 3, 0
        ring = (config.expert_heat_collection_interval,) * self.multi_stage
        self.moe_load = torch.zeros(*ring, slots, dtype=torch.int32 if ring else torch.int64, device="npu")
        self.quant_type = import_module("vllm_ascend.quantization.quant_type").QuantType.W8A8
        lists = ("w13_weight_list", "w2_weight_list", "w13_weight_scale_fp32_list", "w2_weight_scale_list")
        self.names = lists if quantised else ("w13_weight", "w2_weight", "w13_bias", "w2_bias")
        for name, whole in zip(self.names, checkpoint(0)[index], strict=True):
            own = torch.zeros(slots, *whole.shape[1:], device="npu")
            setattr(self, name, [row.clone() for row in own] if quantised else own)
        self.quantised = quantised

    def load(self, tensors):
        """By the map that the layer was built with, as vLLM's loader does."""
        for name, whole in zip(self.names, tensors, strict=True):
            for expert, slot in enumerate(self._expert_map.tolist()):
                if slot >= 0:
                    target, source = getattr(self, name)[slot], whole[expert].to("npu")
                    target.copy_(sys.modules["torch_npu"].npu_format_cast(source, target.form))

    def cast_to_nz(self):
        for name in self.names[:2] if self.quantised else ():
            setattr(self, name, [sys.modules["torch_npu"].npu_format_cast(part, 29) for part in getattr(self, name)])

    def get_log2phy_map(self):
        return self.log2phy

    def clear_moe_load(self):
        self.moe_load.zero_()

    def forward(self, rows, ids):
        """Returns every rank's output, and the tokens that each rank computed."""
        rows, slots = torch.cat(gathered(rows)), torch.cat(gathered(self.log2phy.cpu()[ids].long()))
        ranks, local = slots // self.local_num_experts, slots % self.local_num_experts
        mine, output = ranks == self.ep_rank, torch.zeros_like(rows)
        weights = (torch.stack([part.cpu() for part in getattr(self, name)]) for name in self.names)
        output[mine] = compute(rows[mine], local[mine], *weights)
        counter = self.moe_load[self.passes % len(self.moe_load)] if self.multi_stage else self.moe_load
        counter.add_(local[mine].bincount(minlength=self.local_num_experts).to("npu", counter.dtype))
        self.passes += 1
        dist.all_reduce(output)
        return output, ranks.bincount(minlength=dist.get_world_size())


class Model(nn.ModuleList):
    config = SimpleNamespace()

    def load_weights(self, tensors):
        for layer, own in zip(self, tensors, strict=True):
            layer.load(own)


class Runner:
    dynamic_eplb, eplb_pd_thresholds, drafter, is_eplb_warmuped = True, 16, None, False

    def __init__(self, config):
        self.ascend_config = config
        self.parallel_config = SimpleNamespace(tensor_parallel_size=dist.get_world_size())
        self.loader = import_module("vllm_ascend.eplb.core.eplb_device_transfer_loader").D2DExpertWeightLoader()
        self.manager = Manager()
        shared = self.manager.dict({"expert_map": None, "moe_load": None, "expert_maps": None})
        process = import_module("vllm_ascend.eplb.core.eplb_worker").EplbProcess(
            shared, config.eplb_config.eplb_policy_type, tp_size=dist.get_world_size()
        )
        self.process = process._launch_process()
        updator = import_module("vllm_ascend.eplb.eplb_updator").EplbUpdator
        self.eplb_updator = updator(config.eplb_config, self.loader, process, self.process)

    def eplb_warmup(self):
        if not self.is_eplb_warmuped:
            self.is_eplb_warmuped = True
            adaptor = import_module("vllm_ascend.eplb.adaptor.vllm_adaptor").VllmEplbAdaptor(model=self.model)
            self.loader.set_adator(adaptor)
            self.eplb_updator.set_adaptor(adaptor)
            self.eplb_updator.warm_up_eplb()

    def update_eplb_heat_collection_status(self, num_tokens_padded):
        pass


class WorkerBase:
    """vLLM's, where the plug-in takes hold."""

    def __init__(self):
        self.rank = dist.get_rank()


class Worker(WorkerBase):
    __module__ = "vllm_ascend.worker.worker"

    def __init__(self, config, quantised):
        super().__init__()
        self.config, self.quantised, self.vllm_config = config, quantised, SimpleNamespace(lora_config=None)
        self.inputs = torch.Generator().manual_seed(self.rank)

    def init_device(self):
        self.model_runner = Runner(self.config)

    def load_model(self):
        model = Model(Layer(self.config.eplb_config, index, self.quantised) for index in range(LAYERS))
        model.quant_config, self.model_runner.model = self.quantised or None, model
        model.load_weights(checkpoint(0))
        for layer in model:
            layer.cast_to_nz()
            import_module("vllm_ascend.eplb.adaptor.vllm_adaptor").VllmEplbAdaptor.register_layer(layer)

    def get_model(self):
        return self.model_runner.model

    def compile_or_warm_up_model(self):
        self.execute_model(checkpoint(0), torch.eye(EXPERTS)[7])

    def execute_model(self, tensors, popularity, pools=False):
        """Returns the pass's balance."""
        runner, balances = self.model_runner, []
        runner.update_eplb_heat_collection_status(TOKENS)
        runner.eplb_updator.forward_before()
        for layer, whole in zip(runner.model, tensors, strict=True):
            rows = torch.randn(TOKENS, HIDDEN, generator=self.inputs)
            ids = popularity.multinomial(TOKENS, True, generator=self.inputs)
            output, load = layer(rows, ids)
            torch.testing.assert_close(output.split(TOKENS)[self.rank], compute(rows, ids, *whole))
            balances.append(float(load.float().mean() / load.max()))
        if not pools:
            with stand_in_npu.counting() as self.seen:
                runner.eplb_updator.forward_end(True)
        return sum(balances) / LAYERS

    def sleep(self, level=1):
        for layer in self.get_model() if level == 2 else ():
            layer.log2phy.zero_()
            for name in layer.names:
                for part in getattr(layer, name):
                    part.zero_()

    def start_weight_update(self, is_checkpoint_format=True):
        pass

    def update_weights(self, update_info):
        self.get_model().load_weights(update_info)

    def finish_weight_update(self):
        pass

    def shutdown(self):
        self.model_runner.eplb_updator.shutdown()
        self.model_runner.manager.shutdown()


def set_up_the_rest_of_the_engine(policy_type):
    """What vllm-ascend's balancer takes from modules that need an NPU. Returns its config."""
    group = SimpleNamespace(rank_in_group=dist.get_rank(), world_size=dist.get_world_size())
    group.ranks, group.device_group = list(range(group.world_size)), dist.group.WORLD
    group.all_gather = lambda tensor, dim: torch.cat(gathered(tensor.cpu()), dim)
    one_stage = SimpleNamespace(rank_in_group=0, world_size=1)
    import_module("vllm.distributed").get_ep_group = lambda: group
    import_module("vllm.distributed.parallel_state").get_pp_group = lambda: one_stage
    import_module("vllm.v1.utils").record_function_or_nullcontext = nullcontext
    import_module("vllm_ascend.distributed.parallel_state").get_dynamic_eplb_group = lambda: group
    operation = dist.P2POp

    def on_host(call, tensor, peer, group):
        torch.npu.current_stream().synchronize()
        return operation(call, tensor.host, peer, group)

    dist.P2POp, torch.Tensor.npu = on_host, lambda tensor: tensor.to("npu")
    module = import_module("vllm_ascend.ascend_config")
    cycle = {"expert_heat_collection_interval": 6, "algorithm_execution_interval": 2}
    theirs = module.EplbConfig(
        {"dynamic_eplb": True, "num_redundant_experts": 2, "eplb_policy_type": policy_type} | cycle
    )
    config = SimpleNamespace(eplb_config=theirs, enable_fused_mc2=0, mix_placement=False)
    module.get_ascend_config = lambda: config
    return config


def serve(form, quantised, policy_type):
    from eplb.integrations import vllm as plugin
    from eplb.integrations.plugin import driver

    # The stand-in computes on the CPU, which would take minutes over matrices that suit a device.
    driver.measure_wake_cost = lambda device: 2 + dist.get_rank()
    engines, attach = [], driver.attach
    driver.attach = lambda engine, *args, **options: engines.append(engine) or attach(engine, *args, **options)
    os.environ["EPLB_PLUGIN"] = form
    import_module("vllm.v1.worker.worker_base").WorkerBase = WorkerBase
    plugin.register()
    worker = Worker(set_up_the_rest_of_the_engine(policy_type), quantised)
    worker.init_device()
    worker.load_model()
    worker.model_runner.eplb_warmup()
    worker.compile_or_warm_up_model()
    # What rank 0 starts with is hot.
    popularity, tensors = torch.tensor([0.1, 9, 9, 9, 1, 1, 1, 1]), checkpoint(0)

    def until_balanced(**options):
        balances = []
        while len(balances) < 8 or min(balances[-4:]) < 0.85:
            assert len(balances) < 20_000, f"the balance stayed at {balances[-1]}"
            balances.append(worker.execute_model(tensors, popularity, **options))
        return balances[0]

    seen = {"balance_at_first": until_balanced(), "their_planner_runs": worker.model_runner.process.is_alive()}
    seen["policy"] = type(worker.model_runner.eplb_updator.eplb_process.worker.policy).__name__
    if form == "runtime":
        costs = []
        seen["wake_cost"] = engines[0].wake_cost
        for _ in range(16):
            worker.execute_model(tensors, popularity)
            costs.append([stand_in_npu.total(worker.seen, kind) for kind in ("sync", "launch", "ai_cpu")])
        seen["syncs"], seen["launches"], seen["on_ai_cpu"] = sorted(costs)[8]
        worker.sleep()
        until_balanced()
        for seed, asleep in ((1, False), (2, True)):
            tensors = checkpoint(seed)
            if asleep:
                worker.sleep(level=2)
            worker.start_weight_update()
            worker.update_weights(tensors)
            worker.finish_weight_update()
            until_balanced(pools=asleep)
        worker.execute_model(tensors, popularity)
    dist.barrier()
    worker.shutdown()
    return seen


if __name__ == "__main__":
    os.environ["DYNAMIC_EPLB"] = "true"
    python_npu.install()
    faulthandler.dump_traceback_later(400, exit=True)  # a rank that fails leaves the other waiting
    dist.init_process_group("gloo")
    with importing_ascend():
        print(json.dumps(serve(sys.argv[1], sys.argv[2] == "w8a8", int(sys.argv[3]))))
    dist.destroy_process_group()
