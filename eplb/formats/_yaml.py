"""YAML as plain data."""

from typing import Any

import yaml

from eplb.core import FormatError
from eplb.formats._source import check_bytes, unique_keys

MAX_YAML_BYTES = 16 << 20
_DEEPEST = 16


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return unique_keys(self.construct_pairs(node, deep))


def parse_yaml(text: str) -> Any:
    check_bytes(len(text), MAX_YAML_BYTES)
    try:
        # The fast loader recurses in C, where deep nesting would crash the process.
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST:
                raise FormatError("its YAML is nested too deeply.")
        return yaml.load(text, _Loader)
    except FormatError:
        raise
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise FormatError(f"its YAML is invalid or truncated: {' '.join(str(error).split())[:300]}") from error
