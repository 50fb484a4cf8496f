"""Which functions Dynamo has stopped compiling. `frames.py` hears of it when it happens."""

from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from torch._dynamo import eval_frame
from torch.utils.weak import WeakIdKeyDictionary

from fp8_compile._torch import dynamo


@dataclass(eq=False)
class CompiledFunction:
    """A function that has graphs of ours, until `torch.compiler.reset()` drops them."""

    name: str
    has_hit_limit: bool = False


_functions = WeakIdKeyDictionary()  # by code object
_past_limit: dict[str, None] = {}


def functions_past_limit() -> list[str]:
    """The functions in which this process's FP8 programs have hit a recompile limit."""
    return list(_past_limit)


def function_being_compiled() -> CompiledFunction | None:
    return next(map(_function, dynamo.traced_code()), None)


def graph_count(code: CodeType) -> int:
    return len(eval_frame._debug_get_cache_entry_list(code))


def has_our_graphs(code: CodeType) -> bool:
    return code in _functions


def forget_if_reset(code: CodeType) -> None:
    if code in _functions and not graph_count(code):
        _functions.pop(code)


def name_of(code: CodeType) -> str:
    return f"{code.co_name} ({Path(code.co_filename).name}:{code.co_firstlineno})"


def note_limit(code: CodeType) -> None:
    _function(code).has_hit_limit = True
    _past_limit[name_of(code)] = None


def _function(code: CodeType) -> CompiledFunction:
    if not has_our_graphs(code):
        _functions[code] = CompiledFunction(name_of(code))
    return _functions[code]
