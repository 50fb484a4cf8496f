"""The fp8 backend with stand-ins for Inductor's last stage. All our passes run as in production."""

import functools
import uuid
from dataclasses import replace

import torch

from fp8_compile import Delayed, Recipe
from fp8_compile._torch import absent_gpu, output_code
from fp8_compile._torch.sandbox import boxed, run_eagerly
from fp8_compile.compiler import Compiler
from fp8_compile.config import parse_options
from fp8_compile.hardware.chips import CHIPS
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.offline.attention import gpu_attention
from fp8_compile.runtime import session
from fp8_compile.runtime.compiled import CompiledGraph
from tests.support.poison import poisoned
from tests.support.vendor import Vendor

# For tests whose models are too small for `auto` to convert on a GPU, or that know its bytes.
TENSORWISE = {"recipe": "tensorwise"}
AUTO = {"recipe": "auto"}  # the real default, for the backends below


def recipe(name):
    """The option for one of the oracle's recipe names."""
    if name == "nvfp4_nearest":  # the oracle cannot draw our random numbers
        named, backward = Recipe.named("nvfp4"), {}
        for gemm in ("grad_input", "grad_weight"):
            casts = getattr(named, gemm)
            backward[gemm] = replace(casts, first=replace(casts.first, stochastic=False))
        return Recipe.named("nvfp4", **backward)
    return Recipe.named("mxfp8", mx_rounding="floor") if name == "mxfp8_floor" else name


def delayed(**settings):
    return Recipe.named("delayed", delayed=Delayed(**settings))


def backend_for(inner_compile, options, target=None, timer=None, library=None):
    """Like the other backends here, it runs `tensorwise` unless `options` name a recipe."""
    config, settings = parse_options(TENSORWISE | options)
    # The patterns are Inductor's own, and loading them takes seconds.
    settings = {"pattern_matcher": False, "shape_padding": False} | settings
    compiler = Compiler(settings, inner_compile, timer=timer)
    return lambda module, examples: CompiledGraph(
        module, examples, config, lambda _: compiler, session.current, target, library
    )


def quick_backend(graphs=None, **options):
    """Runs the partitioned graphs operator by operator, and appends them to `graphs`."""

    def collect(module, examples, static_input_idxs, **_):
        module.static_inputs = static_input_idxs
        if graphs is not None:
            graphs.append(module)
        return run_eagerly(module, examples)

    return backend_for(collect, {"emulate": True} | options)


def quick(model, dynamic=None, **options):
    return torch.compile(model, backend=quick_backend(**options), dynamic=dynamic)


def real(model, dynamic=None, **options):
    options = TENSORWISE | {"emulate": True} | options
    return torch.compile(model, backend="fp8", options=options, dynamic=dynamic)


class Interpreted:
    """A model whose GPU output code runs on the CPU, with Triton kernels in the interpreter.

    The first-launch check takes as long as a step, and is off unless `verify` is given. Models
    with one `identity` share its verdicts.
    """

    def __init__(
        self, model, target="h100", dynamic=None, config_index=0, timer=None, identity=None,
        **options,
    ):  # fmt: skip
        from tests.support import first_launch, interpreter

        self.target, self.chip = TARGETS[target], CHIPS[target]
        self.kernel = functools.partial(
            interpreter.launcher, chip=self.chip, config_index=config_index
        )
        self.codes, self.gemms = [], []
        identity = identity or uuid.uuid4().hex
        self.checked = functools.partial(
            first_launch.checked, chip=self.chip, identity=identity, config_index=config_index
        )
        options = {"flavor": self.target.flavor, "verify": False} | options
        library = first_launch.library(self.target, identity)
        backend = backend_for(self._generate, options, self.target, timer, library)

        def with_gpu_attention(module, examples):
            with gpu_attention(module, self.target.arch):
                return backend(module, examples)

        self.compiled = torch.compile(model, backend=with_gpu_attention, dynamic=dynamic)

    def __call__(self, *args, **kwargs):
        return self.compiled(*args, **kwargs)

    def _generate(self, module, examples, **options):
        code, constants = absent_gpu.generate(module, examples, self.chip, **options)
        self.codes.append(code)
        call = output_code.load(poisoned(code), "cpu", self.kernel, self.checked(self.kernel))

        def run(args):
            with Vendor(self.target, self.gemms):
                return call([*args, *constants])

        return boxed(run)


def step(model, compiled, x, grad):
    """The output, then the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    output = compiled(x)
    return [output.detach(), *torch.autograd.grad(output, [x, *model.parameters()], grad)]


def quick_compiler(settings):
    """In place of `fp8_compile.backend.Compiler`, for tests that cannot choose the backend."""
    return Compiler({"pattern_matcher": False, "shape_padding": False} | settings, run_eagerly)
