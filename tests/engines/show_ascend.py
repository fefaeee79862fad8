"""`make run-ascend`: vllm-ascend's own worker answers requests on this CPU while eplb moves its experts."""

import shlex
import tempfile
from pathlib import Path

from engines import checkpoints
from engines.operating import Operator
from engines.servers import command_of, eplb_flags, serving
from engines.show_vllm import VARIABLES, say


def main(folder):
    say("Making a tiny random MoE, and asking transformers for its greedy tokens")
    model, other = (checkpoints.make("qwen3", folder / f"model-{seed}", seed) for seed in (0, 1))
    flags = ["-dp", "2", "--api-server-count", "1", *eplb_flags("ascend", 4)]
    say(
        "Starting vllm-ascend on two ranks, which takes a few minutes. No NPU is used: plain torch acts as an Atlas A2."
    )
    command = command_of("ascend", model, flags, 0)[0]
    print(*(f"{name}={value}" for name, value in VARIABLES.items()), shlex.join(command))
    with serving("ascend", model, flags, folder / "ascend.log", **VARIABLES) as server:
        operator = Operator(server, prompts=4)

        def show():
            print(f"$ eplb status {shlex.join(server.contact)}\n{server.eplb('status', as_json=False)}", flush=True)

        say("Sending requests to one rank until experts have moved. Every token is compared with transformers'.")
        operator.serve_until_experts_move(rank=0)
        show()
        say("Rolling the last move back")
        roll_back(server, operator)
        say("Reloading other weights, and serving until experts have moved again")
        server.reload(other)
        operator.serve_until_experts_move()
        say("Killing the scheduler. The engine serves on, and the scheduler is started again.")
        server.kill_scheduler()
        operator.serve_until(lambda status: status["default"]["healthy"])
        show()
        say(f"All {server.answers_checked} answers were transformers', token for token.")


def roll_back(server, operator):
    server.eplb("pause")
    operator.serve_until(lambda status: status["default"]["decision"] == "paused")
    balanced = operator.layout()
    server.eplb("rollback")
    operator.serve_until(lambda _: (operator.layout() != balanced).any())
    server.eplb("resume")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="eplb-ascend-") as scratch:
        main(Path(scratch))
