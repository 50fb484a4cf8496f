"""The options of the fp8 backend."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence, ValuesView
from dataclasses import dataclass
from typing import Any

from fp8_compile._torch import inductor
from fp8_compile.errors import ConfigError, nearest, require_choice, require_flag
from fp8_compile.numerics.auto import AUTO
from fp8_compile.numerics.formats import FLAVORS
from fp8_compile.numerics.recipes import RECIPE_NAMES, Recipe, as_recipe, recipe_to_data

JSON_VERSION = 1
# What a stored config means if it names no recipe, as it did when the format was released.
STORED_DEFAULTS: dict[str, Any] = {"recipe": "tensorwise"}
RECIPE_CHOICES = (AUTO, *RECIPE_NAMES, "current")
_MOST_LEVELS = 32


@dataclass(frozen=True, kw_only=True, eq=False)
class Config:
    """Every option of `torch.compile(model, backend="fp8", options=...)`, validated.

    A Config unpacks like a dict, so `options=dict(config)` compiles with it.
    """

    recipe: Recipe | str = AUTO
    layer_recipes: Any = ()  # patterns and their recipes, as a dict or as pairs; kept as pairs
    flavor: str = "ocp"
    emulate: bool | None = None
    skip: Sequence[str] = ()
    only: Sequence[str] = ()
    convert_head: bool | str = False
    all_gather: bool = True
    debug_sqnr: bool | int = False
    policy: str | None = None
    memory: str = "balanced"
    templates: bool = True
    gemm: str = "vendor"
    convert_convolutions: bool = False
    verify: bool = True

    def __new__(cls, **options: object) -> Config:
        _require_shallow(options)
        for name in options:  # `__init__` would raise a TypeError, which suggests no other name
            require_choice("option", name, cls.keys())
        return super().__new__(cls)

    def __post_init__(self) -> None:
        require_choice("flavor", self.flavor, FLAVORS)
        require_choice("memory", self.memory, ("balanced", "low", "lowest"))
        require_choice("gemm", self.gemm, ("vendor", "triton"))
        for name in ("all_gather", "templates", "convert_convolutions", "verify"):
            require_flag(name, self[name])
        if self.emulate is not None:
            require_flag("emulate, if set,", self.emulate)
        if not isinstance(self.convert_head, bool) and self.convert_head != "gradients":
            raise ConfigError(
                f"convert_head must be True, False or 'gradients', not {self.convert_head!r}."
            )
        if not isinstance(self.debug_sqnr, int) or self.debug_sqnr < 0:
            raise ConfigError(
                f"debug_sqnr must be False, True or a number of steps, not {self.debug_sqnr!r}."
            )
        recipe, by_layer = _checked(self.recipe), _layer_recipes(self.layer_recipes)
        vars(self).update({name: _patterns(name, self[name]) for name in ("skip", "only")})
        vars(self).update(recipe=recipe, layer_recipes=by_layer)
        if self.policy is not None:
            require_choice("policy", self.policy, ("all", "profitable"))
        elif AUTO not in (recipe, *(each for _, each in by_layer)):
            vars(self).update(policy="all")  # which named recipes imply, so that equals are equal

    @classmethod
    def keys(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def __getitem__(self, name: str) -> Any:
        return {key: getattr(self, key) for key in self.keys()}[name]

    # A recipe and its name are the same option.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.to_json())

    def to_json(self) -> str:
        data = {"version": JSON_VERSION} | dict(self)
        data["recipe"] = recipe_option_to_data(self.recipe)
        data["layer_recipes"] = [[path, recipe_option_to_data(r)] for path, r in self.layer_recipes]
        return json.dumps(data, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Config:
        return cls(**STORED_DEFAULTS | options_from_json(text))


def recipe_option_to_data(value: Recipe | str) -> str | dict[str, Any]:
    return AUTO if value == AUTO else recipe_to_data(value)


def options_from_json(text: str | bytes) -> dict[str, Any]:
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"This is not a JSON config: {error}. Pass the text that Config.to_json() gives."
        ) from error
    _require_shallow(data)
    _check_version(data.pop("version", None) if isinstance(data, dict) else None)
    return data


def _require_shallow(value: object) -> None:
    """Refuse deeply nested options. Call it before anything that recurses, as even `repr` does."""
    level = [value]
    for _ in range(_MOST_LEVELS):
        parts = (each.values() if isinstance(each, Mapping) else each for each in level)
        inner = (x for each in parts if isinstance(each, ValuesView | list | tuple) for x in each)
        level = list({id(x): x for x in inner}.values())  # a list may hold itself
    if level:
        raise ConfigError(
            f"The options are nested over {_MOST_LEVELS} levels deep. Give each a name, a flag, a "
            "list of patterns or a recipe, as Config.to_json() does."
        )


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise ConfigError(f'A config must be a JSON object with "version": {JSON_VERSION}.')
    if version > JSON_VERSION:
        raise ConfigError(
            f"This config has format version {version}, and this release reads up to "
            f"{JSON_VERSION}. Upgrade fp8_compile."
        )


def parse_options(
    options: Mapping[str, Any] | Config | None, mode: str | None = None
) -> tuple[Config, dict[str, Any]]:
    """Split what torch.compile was given into our Config and Inductor's settings."""
    _require_shallow(options)
    if options is not None and not isinstance(options, Mapping | Config):
        raise ConfigError(f"options must be a dict such as {{'recipe': 'rowwise'}}: {options!r}.")
    given = {str(key).replace("-", "_"): value for key, value in dict(options or {}).items()}
    if "version" in given:  # so that a stored config passes as it is
        _check_version(given.pop("version"))
        given = STORED_DEFAULTS | given
    mode = given.pop("mode", mode) or "default"
    require_choice("mode", mode, inductor.modes())
    ours = {name: given.pop(name) for name in Config.keys() if name in given}
    theirs = inductor.setting_types()
    for name, value in given.items():
        if name not in theirs:
            own = [*Config.keys(), "mode"]
            guess = nearest(name, own, cutoff=0.7) or nearest(name, [*own, *theirs])
            raise ConfigError(
                f"Unknown option {name!r}." + (f" Did you mean {guess!r}?" if guess else "")
                + f" The options are {', '.join(own)}, and Inductor's own."
            )  # fmt: skip
        if not isinstance(value, theirs[name]):
            expected = theirs[name].__name__
            raise ConfigError(f"Inductor's option {name!r} must be a {expected}, not {value!r}.")
    return Config(**ours), inductor.modes()[mode] | given


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ConfigError(f"The config sets {key!r} twice. Keep one.")
    return dict(pairs)


def _checked(value: object) -> Recipe | str:
    if not isinstance(value, str):
        return as_recipe(value)
    require_choice("recipe", value, RECIPE_CHOICES)
    return value


def _patterns(option: str, value: object) -> tuple[str, ...]:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    patterns = [value] if isinstance(value, str) else () if value is None else value
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise ConfigError(
            f"{option} must be glob patterns on module paths, such as ['layers.0.*'], "
            f"not {value!r}."
        )
    return tuple(patterns)


def _layer_recipes(value: object) -> tuple[tuple[str, Recipe | str], ...]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)
        for pair in pairs
    ):
        raise ConfigError(
            "layer_recipes must map glob patterns to recipes, such as "
            f"{{'*.down_proj': 'rowwise'}}, not {value!r}."
        )
    return tuple((pattern, _checked(recipe)) for pattern, recipe in pairs)
