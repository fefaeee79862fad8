"""Which vllm-ascend the tools speak to. Its two model runners take other flags and other placement files."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from eplb.core import InvalidArgumentError

_OLDEST, _STABLE, _ONLY_V2 = (0, 23), (0, 30), (0, 35)
_V2_VARIABLE = "VLLM_USE_V2_MODEL_RUNNER"
_VERSION = re.compile(r"v?(\d{1,3})\.(\d{1,3})(?!\d)[\w.+]*(-v2)?")

NO_REPLICAS_ON_A2 = (
    "vllm-ascend's model runner V1 gives wrong answers with redundant experts on Atlas A2. Use no spare slots and "
    "ranks that divide the experts, or runner V2 (--ascend-release 0.35 or 0.30-v2)"
)


@dataclass(frozen=True)
class AscendRelease:
    version: tuple[int, int] = _STABLE
    v2: bool = False  # the model runner
    source: str = "assumed"  # or "given", "installed", or "in use" where a placement file shows it

    @property
    def name(self) -> str:
        return f"vllm-ascend {self.version[0]}.{self.version[1]}, runner V{1 + self.v2}"

    @property
    def option(self) -> list[str]:
        """What makes another eplb command choose the same."""
        value = f"{self.version[0]}.{self.version[1]}{'-v2' * bool(self.variables)}"
        return ["--ascend-release", value] * (self.source == "given")

    @property
    def note(self) -> str:
        why = {
            "assumed": ": the stable line, since none is installed here",
            "installed": ", as installed here",
            "in use": ", going by the placement in use",
        }
        other = " For another, give --ascend-release, such as 0.23, 0.30-v2 or 0.35." * (self.source != "given")
        return f"This is for {self.name}{why.get(self.source, '')}.{other}"

    @property
    def only_v2(self) -> bool:
        """Such a release also has `mode` and `expert_placement_path`."""
        return self.version >= _ONLY_V2

    @property
    def loads_expert_map(self) -> bool:
        """0.30 routes by `expert_map_path`, but loads the experts in their plain order. Those between are unproved."""
        return self.version == _OLDEST

    @property
    def variables(self) -> list[str]:
        """That choose the runner."""
        return [f"{_V2_VARIABLE}=1"] * (self.v2 and not self.only_v2)

    def balancing(self, redundant: int, separators: tuple[str, str] | None = None) -> tuple[list[str], list[str]]:
        """The variables and the flags that switch its balancer on."""
        config = {"num_redundant_experts": redundant}
        if self.v2:
            return self.variables, ["--enable-eplb", "--eplb-config", json.dumps(config, separators=separators)]
        whole = {"eplb_config": {"dynamic_eplb": True, **config}}
        return ["DYNAMIC_EPLB=true"], ["--additional-config", json.dumps(whole, separators=separators)]


@cache
def _installed() -> str | None:
    try:
        return metadata.version("vllm-ascend")
    except metadata.PackageNotFoundError:
        return None


def ascend_release(given: str | None = None, env: Mapping[str, str] = os.environ) -> AscendRelease:
    """`given` is the value of --ascend-release, and `env` what the server will see."""
    text = given if given is not None else _installed()
    version, wants_v2 = _STABLE, env.get(_V2_VARIABLE, "").strip() == "1"
    if text is not None:
        match = _VERSION.fullmatch(text.strip().lower())
        if not match or (version := (int(match[1]), int(match[2]))) < _OLDEST or (match[3] and version == _OLDEST):
            what = "--ascend-release" if given is not None else "the installed vllm-ascend"
            raise InvalidArgumentError(
                f"{what} is {text!r:.40}, which eplb does not know. Give --ascend-release with a release from 0.23 "
                "on, such as 0.30 or 0.35, or 0.30-v2 for model runner V2 on 0.30."
            )
        wants_v2 |= bool(match[3])
    source = "given" if given is not None else "installed" if text else "assumed"
    # 0.23 takes no notice of the variable.
    return AscendRelease(version, version >= _ONLY_V2 or (wants_v2 and version > _OLDEST), source)
