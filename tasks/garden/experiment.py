"""An experiment's config, from its name and the user's overrides."""

import copy
import functools
import importlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from data_io.base.errors import UserError, suggest
from data_io.base.limits import MAX_NESTING
from data_io.base.text import parse_yaml, too_deep
from data_io.storage import files
from data_io.storage.text_files import read_text
from tasks import internals
from tasks.adapters.recording import explaining

Override = str | os.PathLike[str] | Mapping[str, Any]  # A YAML file, `key=value,...` or a dict.
Overrides = Override | Sequence[Override] | None
Read = list[tuple[str, dict[str, Any]]]  # Where each came from, and what it says.
# Each takes seconds to import, so only as many are as it takes to find the name.
_REGISTRIES = ("official.vision", "official.common.registry_imports")


class _Loader(yaml.SafeLoader):
    """Reads `1e-4` and tuples as Model Garden's does, and runs no code."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for nth, (key, _) in enumerate(node.value):
            if key.value in keys[:nth]:  # The first would be dropped.
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+0123456789."
)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_sequence)


def read(overrides: Overrides) -> Read:
    given = [overrides] if isinstance(overrides, str | os.PathLike | Mapping) else overrides or []
    return [
        ("OVERRIDES", _nested(one, "OVERRIDES"))
        if isinstance(one, Mapping)
        else _of_text(os.fspath(one))
        for one in given
    ]


def _of_text(given: str) -> tuple[str, dict[str, Any]]:
    from official.modeling.hyperparams import params_dict

    is_file = files.exists(given)
    if not is_file and "=" not in given:
        raise UserError(f"{given} does not exist. Check OVERRIDES.")
    origin = given if is_file else "OVERRIDES"
    try:
        text = read_text(given) if is_file else params_dict.nested_csv_str_to_json_str(given)
    except RecursionError:
        raise too_deep(origin) from None
    except ValueError as error:
        raise UserError(f"{given} is not of the form key=value,key=value ({error}).") from error
    content = parse_yaml(text, origin, _Loader) or {}
    if not isinstance(content, dict):
        raise UserError(f"{given} must have keys such as `task:` and `trainer:` at its top.")
    return origin, _nested(content, origin)


def _nested(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """A key may have dots, as in `task.model.num_classes`."""
    nested: dict[str, Any] = {}
    for key, value in flattened(values):
        *parents, name = key.split(".")
        if len(parents) >= MAX_NESTING:
            raise too_deep(origin)
        parent = functools.reduce(lambda at, part: at.setdefault(part, {}), parents, nested)
        parent[name] = _with_paths_as_text(value)
    return nested


def _with_paths_as_text(value: Any) -> Any:
    """A run keeps its overrides as JSON."""
    if isinstance(value, list | tuple):
        return [_with_paths_as_text(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _with_paths_as_text(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def load(name: str | None, overrides: Read) -> Any:
    """A new ExperimentConfig, checked as Model Garden's own driver would check it."""
    return copy.deepcopy(_loaded(name, json.dumps(overrides)))


@functools.lru_cache(maxsize=4)
def _loaded(name: str | None, overrides: str) -> Any:
    from official.core import exp_factory

    for registry in _REGISTRIES:
        if name not in internals.experiment_names():
            importlib.import_module(registry)
    if name not in (names := internals.experiment_names()):
        fix = suggest(name, names) if name else "Set it, as in EXPERIMENT = 'resnet_imagenet'."
        raise UserError(
            f"EXPERIMENT is {name!r}. {fix} For one of your own, import its module in the gin file."
        )
    config = exp_factory.get_exp_config(name)
    for origin, values in json.loads(overrides):
        _require_known(origin, config, values)
        with explaining(f"Applying {origin}"):
            config.override(values, is_strict=True)
    for origin, values in json.loads(overrides):
        _require_chosen(origin, config, values)
    with explaining(f"Checking the experiment {name}"):
        config.validate()
    return config


def _require_known(origin: str, config: Any, values: Mapping[str, Any], prefix: str = "") -> None:
    from official.modeling.hyperparams import OneOfConfig, ParamsDict

    known = [name for name in vars(config) if not name.startswith("_")]
    for key, value in values.items():
        if key not in known:
            raise UserError(f"{origin}: the experiment has no {prefix}{key}. {suggest(key, known)}")
        if key == "type" and isinstance(config, OneOfConfig) and value not in (None, *known):
            raise UserError(f"{origin}: {prefix}type is '{value}'. {suggest(str(value), known)}")
        if isinstance(value, Mapping) and isinstance(own := vars(config)[key], ParamsDict):
            _require_known(origin, own, value, f"{prefix}{key}.")


def _require_chosen(origin: str, config: Any, values: Mapping[str, Any], prefix: str = "") -> None:
    """Settings for a kind of backbone, say, count only if `type` names that kind."""
    from official.modeling.hyperparams import OneOfConfig

    if isinstance(config, OneOfConfig) and "type" not in values:
        for key in (key for key in values if key != config.type):
            raise UserError(
                f"{origin} sets {prefix}{key}, which would be ignored, since {prefix}type is "
                f"{config.type}. Set that to {key}."
            )
    for key, value in values.items():
        if isinstance(value, Mapping) and hasattr(own := vars(config).get(key), "as_dict"):
            _require_chosen(origin, own, value, f"{prefix}{key}.")
