"""Real vLLM and SGLang on the CPU, three ways on the same shifting requests: no balancing, their own, and eplb's.

    make bench-engines

Each rank's computed rows, step times and arriving experts are read by the test shim, the same way for all three.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from engines import checkpoints
from engines.servers import eplb_flags, serving

ARMS = ("none", "own", "eplb")
WORDS_OF_A_TOPIC, PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 8, 24, 24, 31  # so a round is about 32 steps
INTERVAL = 64  # eplb's default. The engines' own defaults, 3,000 and 1,000 steps, would never rebalance in this run.


def rounds_of(topics, rounds):
    """Each topic draws its prompts from a few words of its own."""
    rng = np.random.default_rng(0)
    for _ in range(topics):
        words = rng.choice(np.arange(3, checkpoints.WORDS), WORDS_OF_A_TOPIC, replace=False)
        for _ in range(rounds):
            yield rng.choice(words, (PROMPTS, PROMPT_TOKENS)).tolist()


def flags_of(engine, arm, ranks):
    flags = ["-tp", str(ranks)] if engine == "vllm" else ["--tp", str(ranks), "--ep", str(ranks)]
    if arm == "none":
        return flags
    flags += ["--enable-eplb", *eplb_flags(engine, ranks, window_size=INTERVAL, step_interval=INTERVAL)]
    return flags + ["--eplb-rebalance-num-iterations", str(INTERVAL)] * (engine == "sglang")


def read_probe(folder, skipped):
    return [[json.loads(line) for line in path.read_text().splitlines()][skipped:] for path in folder.glob("rank-*")]


def measure(engine, arm, model, ranks, rounds, folder):
    folder.mkdir()
    variables = {"SHIM_PROBE": folder} | ({"EPLB_PLUGIN": "runtime"} if arm == "eplb" else {})
    with serving(engine, model, flags_of(engine, arm, ranks), folder / "server.log", **variables) as server:
        server.complete_all(rounds[0], 2)  # the first passes allocate, and are slow in every arm
        time.sleep(1)
        skipped, began = len(read_probe(folder, 0)[0]), time.perf_counter()
        answers = [server.complete_all(prompts, NEW_TOKENS) for prompts in rounds]
        seconds = time.perf_counter() - began
        memory = sum(process.memory_full_info().pss for process in server.processes)
    by_rank = read_probe(folder, skipped)
    steps = [step for step in zip(*by_rank, strict=False) if step[0]["rows"]]
    rows = np.array([[rank["rows"] for rank in step] for step in steps])  # [steps, ranks, layers]
    times = np.array([max(rank["seconds"] for rank in step) for step in steps])
    decodes = rows.sum(1)[:, 0] <= PROMPTS * checkpoints.TOP_K
    return answers, {
        "engine": engine,
        "balancer": arm,
        "balance": round(float((rows.mean(1) / rows.max(1)).mean()), 3),
        "experts moved": sum(step["moves"] for rank in by_rank for step in rank),
        "longest step, ms": round(times.max() * 1e3),
        "longest decode step, ms": round(times[decodes].max() * 1e3),
        "median step, ms": round(np.median(times) * 1e3),
        "memory, GB": round(memory / 1e9, 2),
        "tokens/s": round(len(rounds) * PROMPTS * NEW_TOKENS / seconds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", default="vllm,sglang")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--topics", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=8, help="of requests on each topic")
    parser.add_argument("--width", type=int, default=512, help="of an expert's hidden layer")
    args = parser.parse_args()
    rounds, results = list(rounds_of(args.topics, args.rounds)), []
    with tempfile.TemporaryDirectory() as scratch:
        model = checkpoints.make("qwen3", Path(scratch) / "model", width=args.width)
        for engine in args.engines.split(","):
            for arm in ARMS:
                answers, result = measure(engine, arm, model, args.ranks, rounds, Path(scratch) / f"{engine}-{arm}")
                if arm == "none":
                    unbalanced = answers
                # Batches form as requests arrive, and another batch may round a near tie the other way.
                result["same answers"] = f"{(np.array(answers) == np.array(unbalanced)).all(-1).mean():.1%}"
                if not results:
                    print("|", " | ".join(result), "|\n" + "|---" * len(result) + "|")
                results.append(result)
                print("|", " | ".join(map(str, result.values())), "|", flush=True)


if __name__ == "__main__":
    main()
