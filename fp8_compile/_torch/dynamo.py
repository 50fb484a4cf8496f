"""The graph that Dynamo hands to a backend, and the call that it came from."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._dynamo import compiled_autograd, convert_frame, eval_frame
from torch._dynamo.source import ConstantSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import counters, preserve_rng_state
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.optim import Optimizer

from fp8_compile._torch.nodes import first_computation, module_path

_STEP = Optimizer.profile_hook_step(lambda: None).__code__  # it wraps every optimizer's `step`
# What `torch.func`'s transforms put around a function's arguments.
_FUNCTORCH_WRAPPERS = (
    "_wrap_for_grad",
    "_set_tensor_requires_grad",
    "_add_batch_dim",
    "_make_dual",
)


@dataclass(frozen=True)
class Input:
    path: str  # relative to the traced frame's module
    is_weight: bool  # a parameter of two or more dimensions, or what F.linear takes as one
    is_parameter: bool
    is_constant: bool  # other state of a module


def describe_inputs(module: fx.GraphModule) -> list[Input]:
    placeholders = module.graph.find_nodes(op="placeholder")
    sources = [_source(node) for node in placeholders]
    module_roots = {s.split("._")[0] for s in sources if "._parameters[" in s or "._modules[" in s}
    linear_weights = set(_linear_weight_names(module))
    inputs = []
    for node, source in zip(placeholders, sources, strict=True):
        example = node.meta.get("example_value")
        is_parameter = isinstance(example, nn.Parameter)
        is_matrix = isinstance(example, torch.Tensor) and example.dim() >= 2
        is_weight = is_matrix and (is_parameter or node.name in linear_weights)
        in_module = is_parameter or source.split(".")[0] in module_roots
        path = module_path(source) or "".join(source.split("'")[1:2])
        inputs.append(Input(path, is_weight, is_parameter, in_module and not is_weight))
    return inputs


def _source(placeholder: fx.Node) -> str:
    argument = placeholder.meta.get("grapharg")
    source = argument.source if argument else getattr(placeholder, "_dynamo_source", None)
    return str(source.name) if source else ""


def _linear_weight_names(module: fx.GraphModule) -> Iterator[str]:
    # A checkpointed region is a submodule whose placeholders are named after the outer ones.
    for graph in _graphs(module):
        for node in graph.find_nodes(op="call_function", target=F.linear):
            weight = node.args[1] if len(node.args) > 1 else node.kwargs["weight"]
            while getattr(weight.target, "__name__", "") in _FUNCTORCH_WRAPPERS:
                weight = weight.args[0]
            if weight.op == "placeholder":
                yield weight.name


def _graphs(module: fx.GraphModule) -> list[fx.Graph]:
    return [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]


def real_inputs(module: fx.GraphModule, examples: Sequence[Any]) -> list[Any]:
    """The user's own parameters in place of the fake ones that DDP's graph splitter passes."""
    placeholders = module.graph.find_nodes(op="placeholder")
    return [
        node.meta["grapharg"].example
        if "grapharg" in node.meta and isinstance(node.meta.get("example_value"), nn.Parameter)
        else example
        for node, example in zip(placeholders, examples, strict=True)
    ]


def signature(module: fx.GraphModule) -> str:
    """Text that differs whenever the joint graph's GEMMs could."""
    lines = [f"{torch.__version__} {torch.is_grad_enabled()}"]
    for device in ("cpu", "cuda"):
        lines.append(f"{torch.is_autocast_enabled(device)} {torch.get_autocast_dtype(device)}")
    for graph in _graphs(module):
        lines.append(graph.python_code("self").src)
        for node in graph.find_nodes(op="placeholder"):
            example = node.meta.get("example_value")
            if isinstance(example, torch.Tensor):
                traits = (example.shape, example.stride(), example.dtype, example.requires_grad)
                lines.append(f"{traits} {getattr(example, 'placements', '')}")
    return "\n".join(lines)


def copy_with_inputs(module: fx.GraphModule, extra: Sequence[tuple[str, bool]]) -> fx.GraphModule:
    """A copy that takes `extra` inputs after its own, each a name and whether it stays in place.

    CUDA graphs may only write to inputs that are declared to keep their address.
    """
    graph = copy.deepcopy(module.graph)
    placeholders = graph.find_nodes(op="placeholder")
    for new, old in zip(placeholders, module.graph.find_nodes(op="placeholder"), strict=True):
        new._dynamo_source = getattr(old, "_dynamo_source", None)
    with graph.inserting_before(first_computation(graph)):
        for name, is_static in extra:
            node: Any = graph.placeholder(name)
            node._dynamo_source = None
            if is_static:
                node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
    copied = fx.GraphModule(module, graph)
    copied.meta = dict(module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        if hasattr(module, name):
            setattr(copied, name, getattr(module, name))
    return copied


def fake_constant_shapes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    mode: Any = detect_fake_mode()
    return [mode.from_tensor(tensor, static_shapes=True) if mode else tensor for tensor in tensors]


class Retrace:
    """Lets a graph be compiled again at call time, with the sizes that were symbolic kept so."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        self.shapes = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.shapes)
        placeholders = module.graph.find_nodes(op="placeholder")
        self.inputs = [
            self._fake(argument, node.meta.get("example_value"), ConstantSource(node.name))
            for node, argument in zip(placeholders, arguments, strict=True)
        ]

    def _fake(self, argument: Any, example: Any, source: Any) -> Any:
        if isinstance(example, torch.SymInt) and isinstance(argument, int):
            symbol = self.shapes.create_symbol(argument, source, DimDynamic.DUCK, positive=None)
            return self.shapes.create_symintnode(symbol, hint=argument, source=source)
        if not isinstance(argument, torch.Tensor):
            return argument
        sizes = [DimDynamic.STATIC if type(s) is int else DimDynamic.DUCK for s in example.shape]
        if DimDynamic.DUCK not in sizes:
            return self.mode.from_tensor(argument, static_shapes=True)
        context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
        plain = argument.detach().requires_grad_(argument.requires_grad)
        return self.mode.from_tensor(plain, source=source, symbolic_context=context)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with convert_frame.compile_lock, preserve_rng_state(), tracing(TracingContext(self.mode)):
            yield
        # Its weak references to the arguments would make `swap_tensors` refuse them.
        convert_frame._clear_fake_mode_weakrefs(self.mode)

    def guard(self) -> Callable[[Sequence[Any]], bool]:
        """Whether what has been compiled is valid for other arguments."""
        if not self.shapes.var_to_range:
            return lambda arguments: True
        slots = [i for i, x in enumerate(self.inputs) if isinstance(x, torch.Tensor | torch.SymInt)]
        text = self.shapes.produce_guards_expression(
            [self.inputs[i] for i in slots], ignore_static=False
        )
        code: Any = compile(text or "True", "<fp8_compile guards>", "eval")
        evaluate = self.shapes.evaluate_guards_expression
        return lambda arguments: evaluate(code, [arguments[i] for i in slots])


def traced_code() -> list[CodeType]:
    """The function that Dynamo is compiling, then those that it has inlined. Empty if none."""
    context = TracingContext.try_get()
    return context.traced_code if context else []


def is_compiled_autograd() -> bool:
    """Whether the frame is a backward pass that it recorded, and not a forward pass run again."""
    is_recorded = any(code.co_filename.startswith("<eval_with_key>") for code in traced_code()[:1])
    return compiled_autograd.in_compiled_autograd_region and is_recorded


def is_optimizer_update(module: fx.GraphModule) -> bool:
    """Whether the graph is part of an optimizer's step, and not of a closure that runs a model."""
    if not traced_code():
        return False
    callers = (frame.f_code for frame in _callers())
    owner = InstructionTranslator.current_tx().f_locals.get("self")
    is_in_step = isinstance(owner, Optimizer) or _STEP in (*traced_code(), *callers)
    return is_in_step and not any(map(_is_from_a_model, module.graph.nodes))


def _is_from_a_model(node: fx.Node) -> bool:
    if node.op == "placeholder":
        return "._parameters[" in _source(node)
    if not node.op.startswith("call_"):
        return False
    x = node.meta.get("example_value")
    records_gradient = isinstance(x, torch.Tensor) and not (x._is_view() or x.is_leaf)
    return records_gradient or node.target is F.linear or bool(node.meta.get("nn_module_stack"))


def is_tracing() -> bool:
    """True while DDP's graph splitter runs a compiled bucket on fake tensors."""
    return TracingContext.try_get() is not None


def in_backward() -> bool:
    """True while a forward pass is being recomputed for checkpointing."""
    return torch._C._current_graph_task_id() != -1


def in_reentrant_checkpoint() -> bool:
    """True in the forward pass of an `autograd.Function`, as in every reentrant checkpoint.

    Unlike `no_grad`, that turns forward-mode gradients off too.
    """
    has_gradients = torch._C._is_fwd_grad_enabled() or torch.is_grad_enabled()
    return not (has_gradients or torch.is_inference_mode_enabled())


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _compiled_calls() -> list[FrameType]:
    """The frames of the calls to torch.compile'd objects that are under way, outermost first."""
    named = [frame for frame in _callers() if frame.f_code.co_name == "compile_wrapper"]
    return [frame for frame in reversed(named) if frame.f_code.co_filename == eval_frame.__file__]


def backend_behind(callback: Any) -> Any:
    """What was given to Dynamo as the backend, without the wrappers that it has put around it."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def _compiled_object(call: FrameType) -> Any:
    function = inspect.unwrap(call.f_locals["fn"], stop=lambda f: hasattr(f, "__self__"))
    return getattr(function, "__self__", function)


def compiled_module() -> nn.Module | None:
    """The outermost running module that was given to torch.compile.

    After a graph break Dynamo names things relative to some inner frame; users expect this root.
    """
    objects = map(_compiled_object, _compiled_calls())
    return next((each for each in objects if isinstance(each, nn.Module)), None)


def compiled_code() -> CodeType | None:
    """The code of the outermost running function that was given to torch.compile."""
    return next((getattr(_compiled_object(c), "__code__", None) for c in _compiled_calls()), None)


def mark_call(token: object) -> bool:
    """Leave `token` on the outermost compiled call. False if it was there already."""
    calls = _compiled_calls()
    marks = calls[0].f_locals.setdefault("fp8_compile_marks", set()) if calls else set()
    is_new = token not in marks
    marks.add(token)
    return is_new


def ends_in_graph_break(module: fx.GraphModule) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


def has_broken_a_graph() -> bool:
    return bool(counters.get("graph_break") or counters.get("unimplemented"))


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module, eval_frame.OptimizedModule) or module._compiled_call_impl is not None


def unwrap_compiled(model: nn.Module) -> nn.Module:
    return model._orig_mod if isinstance(model, eval_frame.OptimizedModule) else model
