"""What the flags of a server's command say about it. vLLM, SGLang and torchrun are understood."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import PurePath

_ALIASES = {
    "-tp": "--tensor-parallel-size", "--tp": "--tensor-parallel-size", "--tp-size": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size", "--pp-size": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size", "--dp": "--data-parallel-size", "--dp-size": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size", "-ep": "--enable-expert-parallel",
    "-dpl": "--data-parallel-size-local", "-dpr": "--data-parallel-start-rank", "-dpn": "--data-parallel-rank",
    "-dpa": "--data-parallel-address", "-dpp": "--data-parallel-rpc-port", "-dpb": "--data-parallel-backend",
}  # fmt: skip
_DEFAULT_PORTS = {"vllm": "8000", "sglang": "30000"}


@dataclass(frozen=True)
class Share:
    """The part of an instance that one server runs: `count` of its `total` DP ranks or nodes, from `first`."""

    first: int
    count: int
    total: int
    unit: str


class CommandLine:
    def __init__(self, argv: list[str]) -> None:
        self.argv = argv
        self.engine = _engine(argv)
        self.flags: dict[str, str] = {}
        for word, following in zip_longest(argv, argv[1:], fillvalue="--"):
            if word.startswith("-"):
                name, equals, value = word.partition("=")
                name = name.replace("_", "-")
                self.flags[_ALIASES.get(name, name)] = value if equals or following.startswith("--") else following

    @property
    def headless(self) -> bool:
        return "--headless" in self.flags or (self.engine == "sglang" and self.flags.get("--node-rank", "0") != "0")

    @property
    def port(self) -> str | None:
        return self.flags.get("--port", _DEFAULT_PORTS.get(self.engine or ""))

    @property
    def leader_address(self) -> str | None:
        given = (self.flags.get(flag) for flag in ("--data-parallel-address", "--master-addr", "--dist-init-addr"))
        return next((address.partition(":")[0] for address in given if address), None)

    @property
    def expert_parallel(self) -> bool:
        """Of a program that we do not know, assume so."""
        return self.engine != "vllm" or "--enable-expert-parallel" in self.flags

    def number(self, flag: str, default: int | None = 1) -> int | None:
        """None when the value is no count, as with an unknown variable or `--nproc-per-node gpu`."""
        if flag not in self.flags:
            return default
        return int(self.flags[flag]) if self.flags[flag].isdecimal() and len(self.flags[flag]) < 7 else None

    @property
    def share(self) -> Share | None:
        """None when the command does not say."""
        nodes, size = self.number("--nnodes"), self.number("--data-parallel-size")
        if self.engine is None or (self.engine == "torchrun" and nodes != 1 and self._ranks_come_from_rendezvous):
            return None
        if self.engine != "vllm" or nodes != 1:
            first, count, total, unit = self.number("--node-rank", 0), 1, nodes, "node rank"
        elif "--data-parallel-rank" in self.flags:
            first, count, total, unit = self.number("--data-parallel-rank"), 1, size, "DP rank"
        else:
            local = size if self._on_ray else self.number("--data-parallel-size-local", size)
            if local is None:
                return None
            first, count, total, unit = self.number("--data-parallel-start-rank", 0), local, size, "DP rank"
        return None if first is None or total is None else Share(first, count, total, unit)

    @property
    def devices(self) -> int | None:
        """How many devices of its node the command uses; None when it does not say."""
        if self.engine == "torchrun":
            return self.number("--nproc-per-node")
        share = self.share
        if share is None or self._on_ray:
            return None
        axes = ["tensor", "pipeline", "prefill-context"]
        if share.unit == "node rank" and "--enable-dp-attention" not in self.flags:
            axes.append("data")
        width = math.prod(self.number(f"--{axis}-parallel-size") or 0 for axis in axes)
        if not (width and share.total):
            return None
        return width * share.count if share.unit == "DP rank" else -(-width // share.total)

    @property
    def _on_ray(self) -> bool:
        return "ray" in (self.flags.get("--distributed-executor-backend"), self.flags.get("--data-parallel-backend"))

    @property
    def _ranks_come_from_rendezvous(self) -> bool:
        return self.flags.get("--rdzv-backend", "static") != "static"


def _engine(argv: list[str]) -> str | None:
    # Up to the first long flag, so that wrappers such as `env`, `numactl -N 0` and `python -m` are seen through.
    for word in argv:
        name = PurePath(word).name
        if word.startswith("--"):
            break
        if name in ("torchrun", "torch.distributed.run"):
            return "torchrun"
        if name in ("vllm", "sglang") or name.startswith(("vllm.entrypoints", "sglang.launch_server")):
            return name.partition(".")[0]
    return None
