"""Parse YAML with the scalar types of YAML 1.2, which OpenAPI requires.

PyYAML implements YAML 1.1, in which `enum: [on, NO, 12:30]` is `[True, False, 750]`.
"""

import re
from typing import Any

import yaml

_MAX_DEPTH = 200
_MAX_NODE_COUNT = 10_000_000
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]*)",
    "float": r"[-+]?(?:\.[0-9]+|(?:0|[1-9][0-9]*)(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _CoreSchemaLoader(yaml.CSafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}


for _tag, _pattern in _SCALAR_PATTERNS.items():
    _CoreSchemaLoader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None
    )


def parse_yaml(text: str) -> Any:
    """Return the value of one YAML document, or raise `ValueError`."""
    try:
        _check_size(text)
        return yaml.load(text, _CoreSchemaLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _check_size(text: str) -> None:
    """Reject nesting that would overflow libyaml's stack, and aliases that expand exponentially."""
    node_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _CoreSchemaLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = node_count - start_count
        elif isinstance(event, yaml.AliasEvent):
            node_count += anchor_sizes.get(event.anchor, 0)
        node_count += 1
        if len(open_collections) > _MAX_DEPTH or node_count > _MAX_NODE_COUNT:
            raise ValueError(f"it exceeds {_MAX_DEPTH} levels or {_MAX_NODE_COUNT:,} nodes")
