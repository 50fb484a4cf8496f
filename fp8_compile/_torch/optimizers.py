"""Running code between an optimizer's step hooks and its step."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def within_step_hooks(
    optimizer: Any, context: contextlib.AbstractContextManager[None]
) -> Iterator[None]:
    """Around a call of `step`: be in `context` after its pre-hooks, and until its post-hooks."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as entered:
        if not hasattr(optimizer, "_optimizer_step_pre_hooks"):  # it never ran Optimizer.__init__
            entered.enter_context(context)
            yield
            return
        depth = 0  # a subclass that calls `super().step()` may run the hooks again

        def before(*_: Any) -> None:
            nonlocal depth
            depth += 1
            if depth == 1:
                entered.enter_context(context)

        def after(*_: Any) -> None:
            nonlocal depth
            depth -= 1
            if depth == 0:
                entered.close()

        hooks.enter_context(optimizer.register_step_pre_hook(before))
        last = hooks.enter_context(optimizer.register_step_post_hook(after))
        optimizer._optimizer_step_post_hooks.move_to_end(last.id, last=False)
        yield
