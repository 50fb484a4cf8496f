"""The files that a command is given, checked ahead of work that takes minutes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp8_compile.config import JSON_VERSION, options_from_json, parse_options
from fp8_compile.errors import ConfigError


def read_options(path: Path, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The options that a JSON file sets, over `defaults`. They are valid."""
    try:
        options = dict(defaults or {}) | options_from_json(path.read_bytes())
        if "recipe" not in options:  # the version then says which is meant
            options["version"] = JSON_VERSION
        parse_options(options)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
    return {name.replace("-", "_"): value for name, value in options.items()}


def check_outputs(*paths: Path | None) -> None:
    """Refuse a path that cannot be written."""
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ConfigError(
                f"Cannot write {path}. Name a file in a folder that exists and that you can "
                "write to."
            )
