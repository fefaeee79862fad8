"""How the kernels are compiled.

Numba notices a change only in a kernel's own file, so a kernel calls no kernel of another module. There is no
fastmath, exp or log in them, since ranks on different processors must arrive at the same plan.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

_log = logging.getLogger("eplb.planner")

Function = TypeVar("Function", bound=Callable[..., Any])


class _OptionalCache(FunctionCache):
    """A full disk or a damaged file costs a compilation, and nothing else."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception as error:  # unpickling a damaged file can raise anything
            _log.warning("compiling %s again, since its cache cannot be read: %r", self._name, error)
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:  # saving reads the index first
            _log.warning(
                "%s is not cached, so each process compiles it: %r. Set NUMBA_CACHE_DIR to a folder with room.",
                self._name,
                error,
            )


def kernel(function: Function) -> Function:
    """Compile on the first call, and keep the result on disk where some folder can be written."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # neither the install nor the user's cache folder is writable
        compiled._cache = _OptionalCache(function)  # noqa: SLF001  as numba's enable_caching does, with our class
    return cast(Function, compiled)


def part(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only kernels call, and that allocates nothing. It takes numbers of any width."""
    # Without the runtime there is no reference counting, which costs more than the work in a small function.
    options: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, error_model="numpy", **options)(function)
