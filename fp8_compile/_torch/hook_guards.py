"""Letting one graph serve any number of copies of a hook that transformers keeps adding.

Each time gradient checkpointing is switched on, transformers gives the embedding another hook that
makes its output require a gradient. TRL's GRPO does that twice a step, and Dynamo guards on the
number of hooks, so no recompile limit would be high enough. Two such hooks do what one does.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext

_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"


def ignore_repeats() -> None:
    """In the frame being compiled, guard on there being such hooks and no others."""
    context = TracingContext.try_get()
    if not (context and context.traced_code):
        return
    output = InstructionTranslator.current_tx().output
    scope = {"L": output.local_scope, "G": output.global_scope}
    guards = context.guards_context.dynamo_guards.inner
    for source in list(output.guard_on_key_order):
        if getattr(source, "member", None) != "_forward_hooks":
            continue
        if _are_all_repeats(eval(source.name, scope, _get_closure_vars())):  # as Dynamo does
            output.guard_on_key_order.remove(source)
            for guard in list(guards):
                if _is_within(guard.originating_source, source):
                    guards.discard(guard)
            install_guard(source.make_guard(_guard_on_repeats))


def _are_all_repeats(hooks: Mapping[int, Callable[..., Any]]) -> bool:
    return {getattr(hook, "__qualname__", None) for hook in hooks.values()} == {_HOOK}


def _is_within(source: Any, root: Any) -> bool:
    return source == root or (hasattr(source, "base") and _is_within(source.base, root))


def _guard_on_repeats(builder: Any, guard: Any) -> None:
    description = [f"{guard.name} holds only hooks that make the output require a gradient"]
    builder.get_guard_manager(guard).add_lambda_guard(
        _are_all_repeats, description, guard.user_stack
    )
