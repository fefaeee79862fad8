"""Network priorities: from a schedule of levels to numbers, and from those to process-group options."""

import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from eplb.core import InvalidArgumentError

LEVELS = ("low", "middle", "high")
DEFAULT_VALUES = {"sdma": (2, 4, 6), "roce": (3, 4, 5)}
UNLISTED_VALUE = 4
DEFAULT_SCHEDULE = {"ep": "high", "migration": "low"}

DOMAINS = (
    *("tp", "dp", "pp", "ep", "cp", "dispatch", "migration", "kv"),
    *("dp-cp", "intra-dp-cp", "inter-dp-cp", "mp", "embd", "pos-embd", "tp-dp-cp", "tp-dp", "tp-cp"),
    *("ep-tp", "tp-ep-mp", "tp-ep-pp", "ep-dp", "hcp"),
)
# A group that a schedule leaves out takes the highest value among those that it follows.
FOLLOWS = {
    "dispatch": ("ep",),
    "dp-cp": ("dp",),
    "mp": ("pp",),
    "ep-dp": ("dp",),
    "tp-ep-pp": ("pp",),
    "tp-ep-mp": ("pp", "tp"),
}


def parse_schedule(text: str, source: str = "the schedule") -> dict[str, str]:
    """Read `{tp:high,pp:low}`. Spaces, quotes, letter case and the braces do not matter."""
    schedule: dict[str, str] = {}
    for entry in filter(str.strip, text.strip().removeprefix("{").removesuffix("}").lower().split(",")):
        name, colon, level = (part.strip().strip("'\"") for part in entry.partition(":"))
        if not colon or level not in (*LEVELS, "medium"):
            raise InvalidArgumentError(
                f"{source} has the entry {entry.strip()!r}. Write NAME:LEVEL with low, middle or high, "
                "such as {tp:high,pp:low}."
            )
        name = _known_domain(name, source)
        if name in schedule:
            raise InvalidArgumentError(f"{source} names {name} twice. Give each domain one level.")
        schedule[name] = "middle" if level == "medium" else level
    if not schedule:
        raise InvalidArgumentError(f"{source} is empty. Write it like {{tp:high,pp:low}}.")
    return schedule


def format_schedule(schedule: Mapping[str, str]) -> str:
    return "{" + ",".join(f"{name}:{level}" for name, level in schedule.items()) + "}"


def level_values(link: str) -> dict[str, int]:
    """The number of each level on `link`, "sdma" or "roce", after the `QOS_*` overrides."""
    values = {}
    for level, default in zip(LEVELS, DEFAULT_VALUES[link], strict=True):
        variable = f"QOS_{link}_{level}".upper()
        text = os.environ.get(variable, "").strip() or str(default)
        if text not in tuple("01234567"):
            raise InvalidArgumentError(f"{variable} is {text!r}. A priority is a whole number from 0 to 7.")
        values[level] = int(text)
    return values


def priorities(schedule: Mapping[str, str], link: str) -> dict[str, int]:
    """The number of every domain on `link`. Migration is low unless the schedule says otherwise."""
    values = level_values(link)
    listed = {name: values[level] for name, level in {"migration": "low", **schedule}.items()}
    result = {name: listed.get(name, UNLISTED_VALUE) for name in DOMAINS}
    for name, leaders in FOLLOWS.items():
        if name not in listed:
            # By level where it is known: on some fabrics a smaller number is the higher priority.
            result[name] = result[max(leaders, key=lambda leader: LEVELS.index(schedule.get(leader, "middle")))]
    return result


def group_options(domain: str, backend: str, options: Any = None) -> Any:
    """`pg_options` that give a new process group the network priority of `domain`, such as "dispatch" or "migration".

    The priority is merged into `options` when those are given. Where there is nothing to set, as on gloo, `options`
    comes back as it was, so None by default. The schedules are in `EPLB_QOS_SDMA` and `EPLB_QOS_ROCE`, as `eplb qos`
    prints them; without one, dispatch is high and migration low.
    """
    domain = _known_domain(domain, "group_options")
    if backend == "undefined":  # what get_backend says after init_process_group() without one
        import torch.distributed

        backend = torch.distributed.get_backend_config()
    # Also the "cpu:gloo,cuda:nccl" form of torch.distributed.get_backend.
    backends = {part.rpartition(":")[2].strip() for part in str(backend).lower().split(",")}
    if "hccl" in backends:
        return _hccl_options(domain, options)
    if "nccl" in backends:
        return _nccl_options(domain, options)
    return options


def _known_domain(name: str, source: str) -> str:
    spelled = name.lower().replace("_", "-")
    if spelled not in DOMAINS:
        raise InvalidArgumentError(f"{source} names the unknown domain {name!r}. Use one of {', '.join(DOMAINS)}.")
    return spelled


def _priority(domain: str, link: str) -> int:
    variable = f"EPLB_QOS_{link.upper()}"
    text = os.environ.get(variable)
    return priorities(parse_schedule(text, variable) if text else DEFAULT_SCHEDULE, link)[domain]


def _network() -> str | None:
    """The kind of network between nodes, or None to leave its classes alone.

    The fabric's administrator decides which classes are lossless, so a class is only set on request.
    """
    network = os.environ.get("EPLB_QOS_NETWORK", "").lower()
    if network not in ("", "roce", "infiniband"):
        raise InvalidArgumentError(f"EPLB_QOS_NETWORK is {network!r}. Use roce or infiniband, or unset it.")
    asked = any(os.environ.get(name) for name in ("EPLB_QOS_ROCE", *(f"QOS_ROCE_{x.upper()}" for x in LEVELS)))
    return network or ("roce" if asked else None)


def _has_sdma_priorities() -> bool:
    """Unless torch_npu says that the chip is older than A3, whose numbers start at 250."""
    npu = getattr(sys.modules.get("torch_npu"), "npu", None)
    return not hasattr(npu, "get_soc_version") or not 0 < npu.get_soc_version() < 250  # type: ignore[union-attr]


def _hccl_options(domain: str, options: Any) -> Any:
    config = {"hccl_sdma_qos": _priority(domain, "sdma")}
    if not _has_sdma_priorities():
        config = {}
        if os.environ.get("EPLB_QOS_SDMA"):
            warnings.warn(f"{domain} gets no SDMA priority: chips before Atlas A3 have none.", stacklevel=3)
    if _network():
        level = _priority(domain, "roce")
        config |= {"qos_service_level": level, "qos_traffic_class": 32 * level}
    if options is None:
        try:
            import torch_npu
        except ImportError as error:
            raise InvalidArgumentError(
                f"the hccl backend needs torch_npu, which did not load: {error}. Install the npu extra beside CANN."
            ) from error
        options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()  # noqa: SLF001
    # The binding hands out a copy, so the dictionary has to be assigned as a whole.
    options.hccl_config = {**options.hccl_config, **config}
    return options


def _nccl_options(domain: str, options: Any) -> Any:
    network = _network()
    if network is None:
        return options
    level = _priority(domain, "roce")
    if options is None:
        import torch.distributed

        group_class = getattr(torch.distributed, "ProcessGroupNCCL", None)
        if group_class is None:
            raise InvalidArgumentError("this build of torch has no NCCL. Install a CUDA build, or use gloo.")
        options = group_class.Options()
    if not hasattr(options.config, "traffic_class"):
        warnings.warn(f"{domain} gets no priority: this torch or NCCL (before 2.26.2) cannot set one.", stacklevel=3)
        return options
    # One field for both: the service level on InfiniBand, the type-of-service byte on RoCE.
    variable, value = ("NCCL_IB_SL", level) if network == "infiniband" else ("NCCL_IB_TC", 32 * level)
    if variable in os.environ:
        warnings.warn(f"{variable} overrides the priority of {domain}. Unset it to tell groups apart.", stacklevel=3)
    options.config.traffic_class = value
    return options
