"""Lists and objects inside one cell of a row, as CSV, Parquet and pandas spell them."""

import ast
import io
import json
import tokenize
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

MAX_DEPTH = 300  # deeper values exhaust Python's stack when they are copied or logged

ARRAY_ADVICE = "pandas writes a NumPy array so; call .tolist() on the cells first, or save as JSONL"


def from_json(value: Any) -> Any:
    """What `value` spells, if it is JSON text; else `value` itself."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def parse_cell(text: str) -> Any:
    """The list or object that a text spells as JSON or as Python; else the text."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):  # Python joins 'a' 'b'
        tokens = tokenize.generate_tokens(io.StringIO(text.strip()).readline)
        if sum(token.type == tokenize.STRING for token in tokens) > 1:
            raise ValueError(f"{text!r:.60} has no commas between its items. {ARRAY_ADVICE}")
    return value


def decode_arrow(value: Any, kind: Any) -> Any:
    """`datasets` stores a field whose type varies, such as a message's content, as JSON text."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return from_json(value)
    if isinstance(value, dict):
        return {name: decode_arrow(member, kind[name].type) for name, member in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [decode_arrow(member, kind.value_type) for member in value]
    return value


def from_pandas(value: Any) -> Any:
    """pandas reads Parquet's lists, at every depth, as NumPy arrays."""
    if isinstance(value, dict):
        return {name: from_pandas(member) for name, member in value.items()}
    if getattr(value, "ndim", None) == 1:
        return [from_pandas(member) for member in value.tolist()]
    return value


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Arrow gives every object in a column the keys of all the others, and fills them with null."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    if isinstance(value, list | tuple):
        return [without_nulls(item, keep) for item in value]
    return value


def is_too_deep(value: Any) -> bool:
    """Goes level by level, since recursion would fail on the very values that it looks for."""
    level = [value]
    for _ in range(MAX_DEPTH):
        holders = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
        if not level:
            return False
    return True
