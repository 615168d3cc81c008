"""Makes an experiment's config from its name and the user's overrides, and checks it."""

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
from data_io.base.parsing import parse_yaml, too_deep_error
from data_io.storage import files
from data_io.storage.text_files import read_text
from tasks import internals
from tasks.adapters.errors import as_user_error

Override = str | os.PathLike[str] | Mapping[str, Any]  # A YAML file, `key=value,...` or a dict.
Overrides = Override | Sequence[Override] | None
# For each override, where it came from and its nested values. A run stores these as JSON.
ParsedOverrides = list[tuple[str, dict[str, Any]]]

_MACRO = "OVERRIDES"  # The origin of an override that is not a file.
# Modules that register experiments. Each takes seconds to import, so they are tried in turn.
_REGISTRIES = ("official.vision", "official.common.registry_imports")
_SCIENTIFIC_NUMBER = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _YamlLoader(yaml.SafeLoader):
    """Reads `1e-4` and tuples as Model Garden's loader does, but runs no code."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        earlier_keys = []
        for key, _ in node.value:
            if key.value in earlier_keys:  # YAML would silently drop the first value.
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'")
            earlier_keys.append(key.value)
        return super().construct_mapping(node, deep)


_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", _SCIENTIFIC_NUMBER, "-+0123456789.")
_YamlLoader.add_constructor("tag:yaml.org,2002:python/tuple", _YamlLoader.construct_sequence)


def read_overrides(overrides: Overrides) -> ParsedOverrides:
    """Parses one override or a list of them, and reads those that are files.

    Raises:
        UserError: If a file is missing, or an override cannot be parsed.
    """
    if isinstance(overrides, str | os.PathLike | Mapping):
        overrides = [overrides]
    return [_read_override(override) for override in overrides or []]


def _read_override(override: Override) -> tuple[str, dict[str, Any]]:
    if isinstance(override, Mapping):
        return _MACRO, _nest_dotted_keys(override, _MACRO)

    from official.modeling.hyperparams import params_dict

    override = os.fspath(override)
    is_file = files.exists(override)
    if not is_file and "=" not in override:
        raise UserError(f"{override} does not exist. Check OVERRIDES.")
    origin = override if is_file else _MACRO
    try:
        text = read_text(override) if is_file else params_dict.nested_csv_str_to_json_str(override)
    except RecursionError:
        raise too_deep_error(origin) from None
    except ValueError as error:
        raise UserError(f"{override} is not of the form key=value,key=value ({error}).") from error
    values = parse_yaml(text, origin, _YamlLoader) or {}
    if not isinstance(values, dict):
        raise UserError(f"{override} must have keys such as `task:` and `trainer:` at its top.")
    return origin, _nest_dotted_keys(values, origin)


def _nest_dotted_keys(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Turns keys such as `task.model.num_classes` into nested dicts."""
    nested: dict[str, Any] = {}
    for key, value in flatten(values):
        *parent_names, name = key.split(".")
        if len(parent_names) >= MAX_NESTING:
            raise too_deep_error(origin)
        parent = nested
        for parent_name in parent_names:
            parent = parent.setdefault(parent_name, {})
        parent[name] = _with_paths_as_text(value)
    return nested


def _with_paths_as_text(value: Any) -> Any:
    """Replaces path objects, since a run keeps its overrides as JSON."""
    if isinstance(value, list | tuple):
        return [_with_paths_as_text(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _with_paths_as_text(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf of nested dicts with its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def load(name: str | None, overrides: ParsedOverrides) -> Any:
    """Returns a new ExperimentConfig, checked as Model Garden's own driver would check it.

    Raises:
        UserError: If there is no such experiment, or an override is unknown, invalid or without
            effect.
    """
    return copy.deepcopy(_load_cached(name, json.dumps(overrides)))


@functools.lru_cache(maxsize=4)
def _load_cached(name: str | None, overrides_json: str) -> Any:
    from official.core import exp_factory

    _require_registered(name)
    config = exp_factory.get_exp_config(name)
    for origin, values in json.loads(overrides_json):
        _refuse_unknown_keys(origin, config, values)
        with as_user_error(f"Applying {origin}"):
            config.override(values, is_strict=True)
    for origin, values in json.loads(overrides_json):
        _refuse_ignored_keys(origin, config, values)
    with as_user_error(f"Checking the experiment {name}"):
        config.validate()
    return config


def _require_registered(name: str | None) -> None:
    """Imports as few of Model Garden's registries as it takes to find an experiment."""
    for registry in _REGISTRIES:
        if name not in internals.experiment_names():
            importlib.import_module(registry)
    names = internals.experiment_names()
    if name not in names:
        fix = suggest(name, names) if name else "Set it, as in EXPERIMENT = 'resnet_imagenet'."
        raise UserError(
            f"EXPERIMENT is {name!r}. {fix} For one of your own, import its module in the gin file."
        )


def _refuse_unknown_keys(
    origin: str, config: Any, values: Mapping[str, Any], prefix: str = ""
) -> None:
    from official.modeling.hyperparams import OneOfConfig, ParamsDict

    known = [name for name in vars(config) if not name.startswith("_")]
    for key, value in values.items():
        if key not in known:
            raise UserError(f"{origin}: the experiment has no {prefix}{key}. {suggest(key, known)}")
        if key == "type" and isinstance(config, OneOfConfig) and value not in (None, *known):
            raise UserError(f"{origin}: {prefix}type is '{value}'. {suggest(str(value), known)}")
        child = vars(config)[key]
        if isinstance(value, Mapping) and isinstance(child, ParamsDict):
            _refuse_unknown_keys(origin, child, value, f"{prefix}{key}.")


def _refuse_ignored_keys(
    origin: str, config: Any, values: Mapping[str, Any], prefix: str = ""
) -> None:
    """Refuses settings for an alternative, such as a backbone, that `type` does not choose."""
    from official.modeling.hyperparams import OneOfConfig

    if isinstance(config, OneOfConfig) and "type" not in values:
        for key in values:
            if key != config.type:
                raise UserError(
                    f"{origin} sets {prefix}{key}, which would be ignored, since {prefix}type is "
                    f"{config.type}. Set that to {key}."
                )
    for key, value in values.items():
        child = vars(config).get(key)
        if isinstance(value, Mapping) and hasattr(child, "as_dict"):
            _refuse_ignored_keys(origin, child, value, f"{prefix}{key}.")
