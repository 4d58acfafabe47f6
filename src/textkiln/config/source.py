"""Reading YAML files, and pointing at the line of a mistake in them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, NodeEvent
from ruamel.yaml.nodes import MappingNode

from textkiln.config.base import Settings
from textkiln.errors import UserError

S = TypeVar("S", bound=Settings)


DEFAULT_FILE = Path("config/config.yaml")
MOST_BYTES, MOST_LEVELS, MOST_VALUES = 2**21, 32, 200_000
# By what the parser says.
_HINTS = {
    "'\\t'": "Indent with spaces, as YAML allows no tabs.",
    "alias": "Put text that begins with * in quotes.",
    "block end": "Check the indentation, and put text that begins with { or [ in quotes.",
    "mapping values": "Check the indentation, and put text that has a colon and a space in quotes.",
    "expected ',' or": "Close the bracket. Within brackets, put text that has {, [ or a comma in quotes.",
}


def _check_size(path: Path) -> None:
    """Before anything is built: a few lines of aliases can stand for billions of values."""
    if path.stat().st_size > MOST_BYTES:
        raise UserError(
            f"{path} is over {MOST_BYTES // 2**20} MiB, the limit for a configuration. Is it the right file?"
        )
    values = 0
    opened: list[tuple[str | None, int]] = []
    aliased: dict[str | None, int] = {}
    for event in YAML(typ="safe", pure=True).parse(path.read_bytes()):
        if isinstance(event, AliasEvent):
            values += aliased.get(event.anchor, 1)
        elif isinstance(event, NodeEvent):
            aliased[event.anchor] = MOST_VALUES if isinstance(event, CollectionStartEvent) else 1  # until it is closed
            opened += [(event.anchor, values)] * isinstance(event, CollectionStartEvent)
            values += 1
        elif isinstance(event, CollectionEndEvent):
            anchor, before = opened.pop()
            aliased[anchor] = values - before
        if len(opened) > MOST_LEVELS or values > MOST_VALUES:
            limit = f"{MOST_VALUES:,} values, aliases written out" if values > MOST_VALUES else f"{MOST_LEVELS} levels"
            raise UserError(f"{path}, line {event.start_mark.line + 1}: a configuration may have at most {limit}.")


class _Spelt:
    """A number that keeps its spelling where a setting takes text: an account 0123, a column 1.10, a run 2024_01."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _SpeltInt(_Spelt, int): ...


class _SpeltFloat(_Spelt, float): ...


class _KeepingSpelling(SafeConstructor):
    def number(self, node: Any) -> _Spelt:
        is_whole = node.tag.endswith("int")
        value = _SpeltInt(self.construct_yaml_int(node)) if is_whole else _SpeltFloat(self.construct_yaml_float(node))
        value.spelling = node.value
        return value


_KeepingSpelling.add_constructor("tag:yaml.org,2002:int", _KeepingSpelling.number)
_KeepingSpelling.add_constructor("tag:yaml.org,2002:float", _KeepingSpelling.number)
_KeepingSpelling.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_yaml(path: Path) -> dict[str, Any]:
    """As YAML 1.2, in which `1e-3` is a number, `no` and `5:00:00` are text, and a repeated key is an error."""
    try:
        _check_size(path)
        reader = YAML(typ="safe", pure=True)
        reader.Constructor = _KeepingSpelling
        values = reader.load(path)
    except MarkedYAMLError as error:
        hint = next((f". {hint}" for sign, hint in _HINTS.items() if sign in str(error.problem)), "")
        raise UserError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}{hint}") from None
    except (YAMLError, OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} should hold `key: value` settings.")
    return values or {}


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both else value
    return merged


class Source:
    """The files that some settings came from."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def error(self, keys: Sequence[Any], message: str) -> UserError:
        """An error at the line of the deepest of `keys` that a file has."""
        place, depth = "", 0
        for path in self.paths:
            node = YAML(typ="safe", pure=True).compose(path)
            for level, key in enumerate(keys, 1):
                pairs = node.value if isinstance(node, MappingNode) else []
                if not (found := [pair for pair in pairs if pair[0].value == str(key)]):
                    break
                node = found[0][1]
                if level >= depth:
                    place, depth = f"{path}, line {found[0][0].start_mark.line + 1}: ", level
        return UserError(f"{place}{'.'.join(map(str, keys))}: {message}")

    def validate(self, kind: type[S], values: Any, keys: Sequence[str] = ()) -> S:
        try:
            return kind.model_validate(values, context=self)
        except ValidationError as error:
            problem = error.errors()[0]
        path = [*keys, *(key for key in problem["loc"] if key != "[key]")]
        if problem["loc"][:1] == ("objective",) and len(problem["loc"]) > 1:
            del path[len(keys) + 1]  # pydantic adds the objective's kind, which is no key
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "unknown_key":
            path.append(problem["ctx"]["key"])
        elif problem["type"] == "missing":
            message = "this setting is required"
        elif problem["type"] in ("model_type", "dict_type"):
            message = f"should be a block of `key: value` settings, not {problem['input']!r}"
        elif problem["type"] != "value_error":
            message = f"{message[0].lower()}{message[1:].partition(', unable to')[0]}, not {problem['input']!r}"
        raise self.error(path, message if message.endswith(("?", ".")) else f"{message}.")
