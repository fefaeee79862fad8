"""An expert-parallel load balancer for Mixture-of-Experts inference."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eplb.core import EplbError, LayoutError

if TYPE_CHECKING:
    from eplb.planner import Plan, Planner, balance, rebalance_experts, split

__all__ = ["EplbError", "LayoutError", "Plan", "Planner", "balance", "rebalance_experts", "split"]

_HERE = Path(__file__).parent


class _Checkout:
    """In a checkout, scheduler/ and worker/ lie beside this package. It finds those two there, and nothing else."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        ours = name in ("eplb.scheduler", "eplb.worker")
        return PathFinder.find_spec(name, [str(_HERE.parent)]) if ours else None


# First, since Python started in a checkout must not mix it with an installed copy.
if not (_HERE / "worker").is_dir():
    sys.meta_path.insert(0, _Checkout())


def __getattr__(name: str) -> Any:
    # Loaded on first use: a rank needs no numba, and the scheduler no torch.
    if name in __all__:
        return getattr(import_module("eplb.planner"), name)
    if name in ("cluster", "formats", "integrations", "scheduler", "worker"):
        return import_module(f"eplb.{name}")
    raise AttributeError(f"module 'eplb' has no attribute {name!r}")
