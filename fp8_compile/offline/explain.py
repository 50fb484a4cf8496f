"""`explain`: the code that a GPU would run for a model, and what it moves."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import fx, nn

from fp8_compile._torch import absent_gpu, dynamo, inductor, nodes, sandbox, wrapper
from fp8_compile.compiler import Compiler
from fp8_compile.config import Config, parse_options
from fp8_compile.diagnostics import page
from fp8_compile.diagnostics.records import formats
from fp8_compile.diagnostics.report import Report
from fp8_compile.errors import Fp8Error, require_choice
from fp8_compile.hardware.calibration import roofline_for
from fp8_compile.hardware.chips import CHIPS, MIB
from fp8_compile.hardware.linears import Linear
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir.printer import format_graph
from fp8_compile.offline.attention import gpu_attention
from fp8_compile.offline.launches import REST, Launch, Parts, replay
from fp8_compile.runtime.compiled import CompiledGraph
from fp8_compile.runtime.names import require_module
from fp8_compile.runtime.planning import Layers
from fp8_compile.runtime.session import Session

# These work by timing candidates on the device.
_UNTIMED = {"shape_padding": False, "benchmark_fusion": False, "triton.cudagraphs": False}
_OTHER_PARTS = ("other GEMMs", "attention", "the rest")
_COMPARED = (
    ("Whole step", "modelled", "ms", "modelled_seconds", 1e3),
    ("Saved for backward", "counted", "MiB", "saved_bytes", 2**-20),
    ("Traffic besides GEMMs and attention", "counted", "MiB", "traffic_bytes", 2**-20),
)


@dataclass(frozen=True)
class Explanation:
    """One call of a model, forward and backward. Figures are counted from the code, not timed."""

    target: str
    graph: str = field(repr=False)
    forward_code: str = field(repr=False)
    backward_code: str = field(repr=False)
    launches: int  # of kernels other than GEMM, attention and convolution
    traffic_bytes: int  # read and written by those kernels
    saved_bytes: int  # kept for the backward pass, parameters excluded
    report: Report = field(repr=False)
    modelled_seconds: float = 0.0  # of every launch, by the roofline model
    _unconverted: "Callable[[], Explanation] | None" = field(
        default=None, repr=False, compare=False
    )
    modelled_parts: Parts = field(default=Parts(), kw_only=True)  # which add up to the seconds
    _extrapolated_layers: int | None = field(default=None, kw_only=True, repr=False)
    # By parameter: each layer as the report has priced it.
    _linears: dict[str, Linear] = field(
        default_factory=dict, kw_only=True, repr=False, compare=False
    )

    @functools.cached_property
    def baseline(self) -> "Explanation":
        """The same for the model unconverted. It is generated when first asked for."""
        return self._unconverted() if self._unconverted else self

    def to_html(self) -> str:
        return self.report.to_html(self)

    def _for_page(self) -> page.ExplainedStep:
        layers, comparisons = self._extrapolated_layers, []
        for what, how, unit, name, factor in _COMPARED if self.baseline is not self else ():
            ours, theirs = (factor * getattr(x, name) for x in (self, self.baseline))
            how += f", extrapolated to {layers} layers" if layers else ""
            comparisons.append((what, how, unit, ours, theirs))
        code = {"Graph": self.graph, "Forward": self.forward_code, "Backward": self.backward_code}
        return page.ExplainedStep(self.target, self.report.gemms, comparisons, code)

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())

    def __getstate__(self) -> dict[str, Any]:
        baseline = {"baseline": self.baseline} if self._unconverted else {}
        return vars(self) | baseline | {"_unconverted": None, "_linears": {}}

    def __str__(self) -> str:
        return f"{self.report}\n\n{figures(self)}" if self.report.gemms else figures(self)


def in_ms(seconds: float) -> str:
    """With three significant digits, or more in place of an exponent."""
    return f"{1000 * seconds:{'.0f' if seconds > 0.1 else '.3g'}}"


def figures(found: Explanation) -> str:
    layers = found._extrapolated_layers
    method = f"extrapolated to all {layers} layers" if layers else "counted"
    text = (
        f"On {found.target}, {method} from generated code: "
        f"{found.launches} launches moving "
        f"{found.traffic_bytes / MIB:.0f} MiB besides GEMMs and attention; "
        f"{found.saved_bytes / MIB:.0f} MiB saved for backward.\n"
        f"Modelled, not timed: {in_ms(found.modelled_seconds)} ms"
    )
    if found.modelled_seconds and found.baseline is not found:
        speedup = found.baseline.modelled_seconds / found.modelled_seconds
        text += f", {speedup:.2f}x the speed of the model unconverted"
    names = f"{formats(found.report.gemms)} GEMMs", *_OTHER_PARTS
    shares = zip(names, found.modelled_parts, strict=True)
    parts = ", ".join(f"{name} {in_ms(seconds)}" for name, seconds in shares if seconds)
    return f"{text}.\nOf those ms: {parts}." if parts else f"{text}."


def explain(
    model: nn.Module,
    *inputs: Any,
    target: str = "h100",
    options: Mapping[str, Any] | Config | None = None,
    backend: str = "fp8",
    kwargs: Mapping[str, Any] | None = None,
) -> Explanation:
    """Generate and count the code of `model(*inputs, **kwargs)` for `target`. Needs no GPU.

    Only shapes and dtypes are read, so the model and its inputs may be on the meta device.
    `backend="inductor"` gives the same for the model unconverted, with no weight stored in FP8.
    """
    model = require_module(model, "explain")
    require_choice("target", target, TARGETS)
    require_choice("backend", backend, ("fp8", "inductor"))
    config, settings = parse_options(options)
    if backend == "fp8":
        TARGETS[target].configured(config.flavor, config.emulate)
    if find_spec("triton") is None:
        raise Fp8Error("explain() generates Triton code, and so needs it: pip install triton")

    mode, fakes = sandbox.without_storage(model, inputs, dict(kwargs or {}))
    device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    trains = torch.is_grad_enabled()

    def record(config: Config | None) -> Explanation:
        recorder = _Recorder(target, config, settings | _UNTIMED)
        model, inputs, kwargs = fakes if config else sandbox.with_plain_weights(mode, *fakes)
        try:
            with (
                sandbox.isolated(model, recorder.backend) as call,
                absent_gpu.flex_attention_may_train(),
                mode,
                torch.autocast("cpu", *autocast),
                torch.set_grad_enabled(trains),
            ):
                call(*inputs, **kwargs)
        except sandbox.NEEDS_REAL_VALUES as error:
            raise Fp8Error(
                f"explain() runs the model without data, and it needs the result of {error.func}. "
                "Explain the submodules on either side of that call, or, if only training makes "
                "it, the model in eval mode (--inference)."
            ) from error
        return recorder.explanation()

    if backend == "inductor":
        return record(None)
    return replace(record(config), _unconverted=functools.partial(record, None))


@dataclass
class _Call:
    """What a call launches and saves, with its backward pass."""

    launches: list[Launch] = field(default_factory=list)
    saved_bytes: int = 0


class _Recorder:
    """A backend that generates each graph's code, and notes every call in place of running it."""

    def __init__(self, target: str, config: Config | None, settings: dict[str, Any]) -> None:
        self.target, self.config, self.settings = target, config, settings
        self.session = Session(is_real_run=False)
        self.graphs: list[str] = []
        self.linears: dict[str, Linear] = {}
        self.code: dict[bool, list[str]] = {False: [], True: []}  # by whether it is backward
        self.total = _Call()

    def backend(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        inputs = dynamo.describe_inputs(module)
        generator = _Generator(self, {i for i, each in enumerate(inputs) if each.is_parameter})

        def compiler(layers: Layers) -> Compiler:
            def observe(graph: fx.Graph) -> None:
                self.linears |= layers.linears_in(graph)
                self.graphs.append(
                    format_graph(graph, lambda g: layers.fqn(g.decision.weight, g.site.caller))
                )

            return Compiler(self.settings, generator, observe, timer=None)

        target = TARGETS[self.target]
        with gpu_attention(module, target.arch):
            if self.config is None:
                return inductor.compile_unconverted(module, examples, self.settings, generator)
            return CompiledGraph(module, examples, self.config, compiler, self.session, target)

    def explanation(self) -> Explanation:
        roofline = roofline_for(TARGETS[self.target])
        launches = self.total.launches
        parts = Parts.of(launches, roofline)
        return Explanation(
            self.target,
            graph="\n\n".join(filter(None, self.graphs)),
            forward_code="\n\n".join(self.code[False]),
            backward_code="\n\n".join(self.code[True]),
            launches=sum(launch.part == REST for launch in launches),
            traffic_bytes=sum(launch.traffic_bytes for launch in launches),
            saved_bytes=self.total.saved_bytes,
            report=self.session.report(),
            modelled_seconds=sum(parts),
            modelled_parts=parts,
            _linears=self.linears,
        )


class _Generator:
    """Stands in for Inductor's `compile_fx_inner`, for a forward graph and then its backward."""

    def __init__(self, recorder: _Recorder, parameters: set[int]) -> None:
        self.recorder, self.parameters = recorder, parameters
        self.parameter_memory: set[tuple[int, int]] = set()
        self.call = _Call()

    def __call__(self, module: fx.GraphModule, examples: list[Any], **options: Any) -> Any:
        placeholders = module.graph.find_nodes(op="placeholder")
        tensors = [node for node in placeholders if isinstance(nodes.value(node), torch.Tensor)]
        memory = {node: sandbox.storage_of(nodes.value(node)) for node in tensors}
        is_backward = options.get("is_backward", False)
        if is_backward:
            saved = {memory[node] for node in tensors if not nodes.is_gradient_input(node)}
            self.call.saved_bytes = sum(size for _, size in saved - self.parameter_memory)
        else:
            self.call = _Call()
            self.parameter_memory = {
                memory[node] for node in tensors if nodes.input_index(node) in self.parameters
            }
        call = self.call
        results = [nodes.value(node) for node in nodes.tree_leaves(module.graph.output_node().args)]

        code, constants = absent_gpu.generate(
            module, examples, CHIPS[self.recorder.target], **options
        )
        with wrapper.untraced():
            inputs = [_empty_like(x, "meta") for x in (*map(nodes.value, placeholders), *constants)]
            call.launches += replay(code, inputs) if code else []
        self.recorder.code[is_backward].append(code)

        def run(arguments: list[Any]) -> Any:
            self.recorder.total.launches += call.launches
            self.recorder.total.saved_bytes += call.saved_bytes
            return [_empty_like(result, "cpu") for result in results]

        return sandbox.boxed(run)


def _empty_like(x: Any, device: str) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
