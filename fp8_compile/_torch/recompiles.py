"""Telling when Dynamo has stopped compiling a function, of which it tells no backend."""

from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from torch._dynamo import config, convert_frame, eval_frame
from torch._dynamo.utils import counters
from torch._guards import CompileContext, TracingContext


def _limits_hit() -> int:
    """How often any function has hit the recompile limit in this process."""
    counts: dict[str, int] = counters.get("unimplemented", {})
    return sum(count for message, count in counts.items() if "recompile limit exceeded" in message)


@dataclass(frozen=True, eq=False)
class CompiledFunction:
    """A function, as it stood when one of its graphs was compiled."""

    code: CodeType
    frame_id: int | None
    limit: int
    accumulated_limit: int
    limits_hit: int

    @property
    def name(self) -> str:
        code = self.code
        return f"{code.co_name} ({Path(code.co_filename).name}:{code.co_firstlineno})"

    def is_past_limit(self) -> bool:
        """Whether some function has hit a limit since, and this one has reached its own."""
        graphs = len(eval_frame._debug_get_cache_entry_list(self.code))
        attempts = convert_frame.FRAME_COMPILE_COUNTER.get(self.frame_id, 0)  # type: ignore[arg-type]
        is_full = graphs >= min(self.limit, config.recompile_limit) and attempts > graphs
        most_attempts = min(self.accumulated_limit, config.accumulated_recompile_limit)
        return _limits_hit() > self.limits_hit and (is_full or attempts > most_attempts)


def function_being_compiled() -> CompiledFunction | None:
    context, compile_id = TracingContext.try_get(), CompileContext.current_compile_id()
    if not (context and context.traced_code and compile_id):
        return None
    code = context.traced_code[0]
    limits = config.recompile_limit, config.accumulated_recompile_limit
    return CompiledFunction(code, compile_id.frame_id, *limits, _limits_hit())
