"""EPLB_PLUGIN=runtime in the real engines. Every token that is served is compared with transformers'."""

import json
from pathlib import Path

import numpy as np
import pytest
from engines.operating import Operator
from engines.servers import eplb_flags

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1800)]

RUNTIME = {"EPLB_PLUGIN": "runtime", "EPLB_INTERVAL": 8}
DRAFT = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
INDUCTOR = json.dumps({"mode": 3, "backend": "inductor"})
INTERPRETED = {"TRITON_INTERPRET": 1, "CUDA_VISIBLE_DEVICES": "", "VLLM_USE_V2_MODEL_RUNNER": 1}
SET_UPS = {
    "vllm-tp": ("qwen3", "-tp 2", {}, ["default"]),
    "vllm-dp": ("stacked", "-dp 2 --api-server-count 1", {"EPLB_SOURCE": "peer"}, ["default"]),
    "vllm-dp-tp": ("qwen3", "-dp 2 -tp 2 --api-server-count 1", {}, ["default"]),
    "vllm-level": ("qwen3", "-tp 2", {"EPLB_DISPATCH": "level"}, ["default"]),
    "vllm-runner-v2": ("qwen3", "-tp 2", INTERPRETED, ["default"]),
    "vllm-inductor": ("qwen3", ["-tp", "2", "--compilation-config", INDUCTOR], {"TORCHDYNAMO_DISABLE": 0}, ["default"]),
    "vllm-draft": ("glm-mtp", ["-tp", "2", "--speculative-config", DRAFT], {}, ["default", "default-draft"]),
    "sglang-tp": ("qwen3", "--tp 2 --ep 2", {}, ["default"]),
    "sglang-dp-attention": ("qwen3", "--tp 2 --ep 2 --dp 2 --enable-dp-attention", {}, ["default"]),
    "sglang-dense-layer": ("deepseek", "--tp 2 --ep 2", {}, ["default"]),
    "sglang-pipeline": ("qwen3", "--tp 2 --ep 2 --pp-size 2", {}, ["default-pp0", "default-pp1"]),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_answers_stay_through_moves_a_rollback_a_reload_and_a_killed_scheduler(name, start, checkpoint):
    engine, (kind, flags, variables, jobs) = name.partition("-")[0], SET_UPS[name]
    flags = [*(flags.split() if isinstance(flags, str) else flags), *eplb_flags(engine, 4)]
    server = start(engine, checkpoint(kind), flags, **RUNTIME, **variables)
    operator = Operator(server, jobs, prompts=2 if variables is INTERPRETED else None)
    assert Path(server.contact[-1]).read_text() not in server.output
    # vLLM loads no spare slots from stacked tensors, nor for this draft model.
    assert ("replicas differ" in server.output) == (kind in ("stacked", "glm-mtp"))
    # With data parallelism, the other rank is idle for now.
    operator.serve_until_experts_move(rank=0 if "-dp" in name else None)

    server.eplb("pause", "--job", jobs[0])
    operator.serve_until(lambda status: status[jobs[0]]["decision"] == "paused")
    balanced = operator.layout()
    server.eplb("rollback", "--job", jobs[0])
    operator.serve_until(
        lambda status: status[jobs[0]]["decision"] == "paused" and (operator.layout() != balanced).any()
    )
    server.eplb("resume", "--job", jobs[0])
    operator.serve_until(lambda status: (operator.layout() != np.sort(start_layout(balanced))).any())

    # From here on, an expert with the old weights would show.
    server.reload(checkpoint(kind, seed=1))
    operator.serve_until_experts_move()

    server.kill_scheduler()
    operator.serve_until(lambda status: all(job["healthy"] for job in status.values()))
    assert "scheduler has died" in server.output


def start_layout(like):
    return np.tile(np.arange(like[0].size) % (like.max() + 1), (len(like), 1)).reshape(like.shape)
