"""Flags about experts and data parallelism that an engine does not have."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping

from eplb.cluster.flags._command import CommandLine

_OUR_SUBJECT = re.compile(
    r"eplb|redundant|data-parallel|expert-(parallel|location|placement|distribution)|a2a|^--[tde]p\b"
)


def unknown_flags(command: CommandLine, known: Collection[str], advice: Mapping[str, str]) -> Iterator[str]:
    """`advice` says what to write for a flag that has gone, or that belongs to the other engine."""
    for flag in command.spelled:
        if flag in advice:
            yield f"there is no {flag}. {advice[flag]}"
        elif _OUR_SUBJECT.search(flag):
            name = flag.replace("--no-", "--", 1)
            # Both engines take any unambiguous beginning of a flag.
            if not any(each.startswith(name) for each in known):
                near = difflib.get_close_matches(name[:80], known, 1)
                yield f"there is no {flag}.{f' Is it meant to be {near[0]}?' if near else ''}"
