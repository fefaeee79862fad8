"""The ways to spread a model over the devices of one instance."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from eplb.core import InvalidArgumentError, slots_per_rank
from eplb.models import Mixer, ModelShape
from eplb.sizing._device import DeviceProfile
from eplb.sizing._kernels import wake_tokens
from eplb.sizing._settings import Settings


@dataclass(frozen=True)
class Parallel:
    """Attention is TP x DP and the experts are EP x MoE-TP x MoE-DP, both over all the devices."""

    devices: int
    tp: int
    ep: int
    moe_dp: int = 1

    @property
    def dp(self) -> int:
        return self.devices // self.tp

    @property
    def moe_tp(self) -> int:
        return self.devices // (self.ep * self.moe_dp)

    def __str__(self) -> str:
        if self.devices % self.tp or self.devices % (self.ep * self.moe_dp):
            return f"TP{self.tp} EP{self.ep} MoE-DP{self.moe_dp}"
        extra = f" MoE-TP{self.moe_tp}" * (self.moe_tp > 1) + f" MoE-DP{self.moe_dp}" * (self.moe_dp > 1)
        return f"TP{self.tp} DP{self.dp} EP{self.ep}{extra}"

    def fault(self, model: ModelShape) -> str | None:
        """Why the model cannot be cut this way."""
        if self.devices % self.tp:
            return f"TP {self.tp} does not divide the {self.devices} devices"
        for mixer in model.kinds:
            if mixer.heads % self.tp:
                return f"TP {self.tp} does not divide the {mixer.heads} attention heads"
            if mixer.kv_heads % self.tp and self.tp % mixer.kv_heads:
                return f"TP {self.tp} can neither split nor repeat the {mixer.kv_heads} KV heads evenly"
        if self.devices % (self.ep * self.moe_dp):
            return f"EP {self.ep} x MoE-DP {self.moe_dp} does not divide the {self.devices} devices"
        if model.expert_width % self.moe_tp:
            return f"MoE-TP {self.moe_tp} does not divide the experts' width of {model.expert_width}"
        if self.ep > 2 * model.experts:
            return f"EP {self.ep} is more than two ranks for each of the {model.experts} experts"
        return None


@dataclass(frozen=True)
class Deployment:
    model: ModelShape
    device: DeviceProfile
    settings: Settings
    parallel: Parallel

    @property
    def least_slots(self) -> int:
        return slots_per_rank(self.model.experts, self.parallel.ep, 0)

    @property
    def expert_nodes(self) -> int:
        """The nodes that the planner is told of."""
        nodes, rest = divmod(self.parallel.ep, self.device.devices_per_node)
        return 1 if rest else nodes

    @property
    def wake_cost(self) -> float:
        """The time to read one expert's weights, in tokens."""
        return wake_tokens(self.device.for_ranks(self.parallel.ep), self.model, self.settings.precision.experts)

    @property
    def scaled_cache(self) -> bool:
        """Whether sparse attention runs on FlashMLA, whose 8-bit cache is larger."""
        if self.settings.engine.name is None:
            return self.model.architecture == "deepseek_v32"
        return self.settings.engine.name in ("vllm", "sglang") and not self.device.tflops_4bit

    def mixers(self, draft_layers: int) -> dict[Mixer, int]:
        return Counter(self.model.kinds) + Counter({self.model.draft_mixer: draft_layers})


@dataclass(frozen=True)
class Sizes:
    """The sizes to try. None given means all that can work."""

    tp: Sequence[int] = ()
    ep: Sequence[int] = ()
    moe_dp: Sequence[int] = ()
    spare_slots: Sequence[int] = (0,)

    def check(self, model: ModelShape, instances: Sequence[int]) -> None:
        """Refuse sizes that no instance can have, and sizes that leave an instance no layout at all."""
        for devices in instances:
            possible = {parallel for parallel in Sizes().layouts(model, devices) if not parallel.fault(model)}
            for name in ("tp", "ep", "moe_dp"):
                given, valid = getattr(self, name), sorted({getattr(parallel, name) for parallel in possible})
                wrong = [size for size in given if not 1 <= size <= max(instances)]
                if wrong or (given and not set(given) & set(valid)):
                    size = (wrong or given)[0]
                    alone = Parallel(devices, **{"tp": 1, "ep": 1, "moe_dp": 1, name: size})
                    cause = f"the number of devices is {devices}" if wrong else alone.fault(model)
                    raise InvalidArgumentError(
                        f"--{name.replace('_', '-')}-sizes {size} is impossible: {cause}. "
                        f"On {devices} devices, choose from {', '.join(map(str, valid))}."
                    )
            if not possible & set(asked := self.layouts(model, devices)):
                pairs = sorted({(parallel.ep, parallel.moe_dp) for parallel in possible})
                raise InvalidArgumentError(
                    f"the sizes given leave no layout: {asked[-1].fault(model)}. On {devices} devices, "
                    f"EP x MoE-DP can be {', '.join(f'{ep}x{moe_dp}' for ep, moe_dp in pairs)}."
                )
        for spare in self.spare_slots:
            if not 0 <= spare < model.experts:
                raise InvalidArgumentError(
                    f"--spare-slots {spare} is impossible: a rank holds each of the {model.experts} experts at most "
                    f"once. Choose from 0 to {model.experts - 1}."
                )

    def layouts(self, model: ModelShape, devices: int) -> list[Parallel]:
        """Every size that was given appears, even a faulty one, so that it gets its reason."""
        divisors = [size for size in range(1, devices + 1) if devices % size == 0]
        tps = self.tp or [size for size in divisors if all(mixer.heads % size == 0 for mixer in model.kinds)]
        return [
            Parallel(devices, tp, ep, moe_dp)
            for tp, ep, moe_dp in product(*(sorted(set(sizes or divisors)) for sizes in (tps, self.ep, self.moe_dp)))
            if devices % (ep * moe_dp) == 0
            or (self.ep and self.moe_dp)
            or (devices % ep and moe_dp == 1)
            or (devices % moe_dp and ep == 1)
        ]
