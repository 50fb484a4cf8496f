"""The host's time for one compiled call of many linears, which bounds the speed of decoding.

Guards, our lookups and AOTAutograd's wrappers all run. Generated code is replaced by a function
that returns the outputs of its first run, as replaying a CUDA graph would.
"""

import argparse
import functools
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

import fp8_compile
from fp8_compile._torch import inductor
from fp8_compile._torch.sandbox import boxed, run_eagerly
from fp8_compile.compiler import Compiler
from fp8_compile.config import Config
from fp8_compile.runtime import session
from fp8_compile.runtime.compiled import CompiledGraph


def replayed(module: fx.GraphModule, examples: Any, **_: Any) -> Callable[..., Any]:
    run, outputs = run_eagerly(module, examples), []

    def replay(arguments: list[Any]) -> Any:
        if not outputs:
            outputs.append(run(arguments))
        return outputs[0]

    return boxed(replay)


def backend(recipe: str | None, module: fx.GraphModule, examples: Any) -> Callable[..., Any]:
    if recipe is None:
        return inductor.compile_unconverted(module, examples, {}, replayed)
    config, compiler = Config(recipe=recipe, emulate=True), Compiler({}, replayed)
    return CompiledGraph(module, examples, config, lambda _: compiler, session.current)


WAYS = {
    "Inductor": (None, False),
    "tensorwise": ("tensorwise", False),
    "tensorwise, stored weights": ("tensorwise", True),
    "delayed": ("delayed", False),
}


def compiled_call(layers: int, recipe: str | None, is_stored: bool) -> Callable[[], Any]:
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(layers)))
    if is_stored:
        fp8_compile.quantize_parameters(model, {"recipe": recipe})

    def forward(x: torch.Tensor) -> torch.Tensor:
        return model(x)

    forward.__code__ = forward.__code__.replace()  # or a call would try the other ways' guards
    compiled = torch.compile(forward, backend=functools.partial(backend, recipe))
    return functools.partial(compiled, torch.randn(1, 32))


def _mean_seconds(call: Callable[[], Any]) -> float:
    return timeit.timeit(call, number=20) / 20


def print_least_times(timers: dict[str, Callable[[], float]], against: str) -> None:
    """They take turns, so that the machine's other work falls on all of them alike."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(500)]
    least = {name: min(times[name] for times in rounds) for name in timers}
    print(f"| | Host time, us | Against {against} |\n|---|---|---|")
    for name, seconds in least.items():
        print(f"| {name} | {1e6 * seconds:.0f} | {seconds / least[against]:.2f}x |")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=100)
    layers = parser.parse_args().layers
    calls = {name: compiled_call(layers, *way) for name, way in WAYS.items()}
    timers = {name: functools.partial(_mean_seconds, call) for name, call in calls.items()}
    print_least_times(timers, against="Inductor")


if __name__ == "__main__":
    main()
