"""Each round's verdict, written once. A rank that hears nothing from the others finds it here."""

import logging
from typing import Any

from eplb.core import LayoutError

log = logging.getLogger("eplb.worker")

_KEY = "verdict"


class Verdicts:
    """One key holds the last round that was decided and the last that was won.

    That is enough: no later round can be won without the rank that still asks about this one.
    """

    def __init__(self, store: Any) -> None:
        self._store = store
        self._seen = b""

    def decide(self, number: int, yes: bool) -> bool:
        """Write the verdict on round `number` unless there is one, and return the one that stands."""
        if yes and not self._reachable():
            return False  # only this rank could have written a yes
        try:
            while True:
                decided, won = map(int, (self._seen or b"0 0").split())
                if decided >= number:
                    return won == number
                self._seen = self._store.compare_set(_KEY, self._seen, b"%d %d" % (number, number if yes else won))
        except RuntimeError as error:
            raise LayoutError(
                f"this rank cannot learn whether the others switched layout, since the group's store failed: {error}"
            ) from error

    def _reachable(self) -> bool:
        """Asked first, because a write that fails leaves its outcome unknown, and that ends serving."""
        try:
            self._store.check([_KEY])
        except RuntimeError as error:
            log.warning("the layout stays, since the group's store cannot be reached: %s", error)
            return False
        return True
