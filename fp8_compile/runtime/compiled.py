"""The callable that Dynamo gets back.

Dynamo reuses one graph for identical blocks. Which block is calling is known only from the weights
passed in, so each call looks up its instance by them, and runs the variant compiled for its plan.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from fp8_compile._torch import dynamo, hook_guards, inductor, recompiles, stock_layers
from fp8_compile._torch.unpacking import Unpacked, picker
from fp8_compile.analysis.findings import Finding
from fp8_compile.compiler import Compiler, compile_graph
from fp8_compile.config import Config
from fp8_compile.hardware.targets import TRITON, Target
from fp8_compile.ir.plan import Plan
from fp8_compile.runtime.instance import Instance
from fp8_compile.runtime.planning import Layers, plan_layers
from fp8_compile.runtime.session import Session
from fp8_compile.verify import vendor, verdicts

_NOT_PYTHON = "the check needs Inductor's Python wrapper. Unset cpp_wrapper, or pass verify=False"


@dataclass(frozen=True, eq=False)
class Variant:
    run: Callable[..., Any]
    findings: list[Finding]
    # Dynamo guards the first variant. Later ones are compiled behind its back and guard themselves.
    accepts: Callable[[Sequence[Any]], bool] = lambda arguments: True


@dataclass(frozen=True)
class Binding:
    instances: dict[Variant, Instance]  # one for each, as they may convert other GEMMs
    variants: list[Variant]
    epoch: int
    watchers: list[weakref.ref[Any]]  # each drops this binding when its weight is freed


class CompiledGraph:
    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        config: Config,
        compiler: Callable[[Layers], Compiler],
        session: Session,
        target: Target | None = None,
        library: vendor.Library | None = None,
    ) -> None:
        """A `target` stands in for the weights' device, and a `library` for its vendor's GEMMs."""
        self.library = library or (None if target else vendor.Library())
        self.config, self.compiler = config, compiler
        self.session, self.target = session, target
        self.function = recompiles.function_being_compiled()
        self.is_alone = stock_layers.is_compiled_alone()
        hook_guards.ignore_repeats()
        self.unpacked = Unpacked(module, examples)
        self.module = self.unpacked.module
        self.inputs = dynamo.describe_inputs(module)
        self.inputs += [dynamo.Input("", False, False, True)] * self.unpacked.added_count
        self.parameters = [i for i, x in enumerate(self.inputs) if x.is_weight and x.is_parameter]
        self.weights = picker(self.parameters)
        self.bindings: dict[tuple[int, ...], Binding] = {}

        arguments = dynamo.real_inputs(module, examples)
        layers, instance = self._identify(arguments)
        self.fake_added = dynamo.fake_constant_shapes(instance.added_inputs(arguments))
        inputs = [*self.unpacked.examples(examples), *self.fake_added]
        self.first = Variant(*self._compile(layers, inputs))
        self.variants: dict[Plan, list[Variant]] = {layers.plan: [self.first]}

    def __call__(self, *arguments: Any) -> Any:
        binding = self.bindings.get(self._key(arguments))
        unpacked = self.unpacked(arguments)
        if binding is None or binding.epoch != self.session.epoch:
            if dynamo.is_tracing():
                return self.unpacked.results(self.first.run(*unpacked, *self.fake_added), arguments)
            binding = self._bind(arguments, unpacked)
        variant = self._variant(binding.variants, arguments, unpacked)
        if (instance := binding.instances.get(variant)) is None:
            instance = binding.instances[variant] = self._publish(
                *self._identify(arguments), variant
            )
        instance.begin_call()
        results = variant.run(*unpacked, *instance.added_inputs(arguments))
        return self.unpacked.results(results, arguments)

    def _variant(
        self, variants: list[Variant], arguments: Sequence[Any], unpacked: Sequence[Any]
    ) -> Variant:
        for variant in variants:
            if variant.accepts(unpacked):
                return variant
        return self._add_variant(arguments)

    def _key(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """Watchers follow a weight's attributes, which `swap_tensors` can give to another."""
        weights = self.weights(arguments)
        if not weights:
            return ()
        return *map(id, weights), id(weights[0].__dict__), dynamo.in_reentrant_checkpoint()

    def _identify(self, arguments: Sequence[Any]) -> tuple[Layers, Instance]:
        layers = plan_layers(self.inputs, arguments, self.config, self.target, self.is_alone)
        parameters = {index: arguments[index] for index in self.parameters}
        return layers, Instance(layers, parameters, self.config, self.session)

    def _compile(
        self, layers: Layers, inputs: Sequence[Any]
    ) -> tuple[Callable[..., Any], list[Finding]]:
        compiler = self.compiler(layers)
        run, findings = compile_graph(self.module, inputs, layers.plan, compiler)
        if not (layers.plan.verify and layers.device and self.library):
            return run, findings
        if not inductor.writes_python(compiler.settings):
            verdicts.note_unchecked("wrapper", "Each kernel", _NOT_PYTHON)
        failed: tuple[str, ...] = ()
        while True:  # the calls that replace failed ones are checked in turn
            calls = {each.vendor_call for each in findings if each.vendor_call}
            if not (new := vendor.failing(calls - {*failed}, layers.device, self.library)):
                break
            failed += new
            plan = replace(layers.plan, failed_vendor_calls=failed)
            run, findings = compile_graph(self.module, inputs, plan, compiler)
        ours = functools.partial(replace, kernel=TRITON, overlap=None)
        return run, [ours(each) if each.vendor_call in failed else each for each in findings]

    def _publish(self, layers: Layers, instance: Instance, variant: Variant) -> Instance:
        returns = not dynamo.ends_in_graph_break(self.module)
        instance.publish(layers, variant.findings, self.function, returns)
        return instance

    def _bind(self, arguments: Sequence[Any], unpacked: Sequence[Any]) -> Binding:
        layers, instance = self._identify(arguments)
        key = self._key(arguments)  # only now, as a weight's first use gives it other attributes
        variants = self.variants.setdefault(layers.plan, [])
        variant = self._variant(variants, arguments, unpacked)
        if (old := self.bindings.get(key)) and variant in old.instances:
            instance.sampler = old.instances[variant].sampler  # a step may be under way
        self._publish(layers, instance, variant)
        self.session.on_new_layers()
        bindings = self.bindings
        watchers = [
            weakref.ref(vars(weight), lambda _: bindings.pop(key, None))
            for weight in self.weights(arguments)
        ]
        bindings[key] = Binding({variant: instance}, variants, self.session.epoch, watchers)
        return bindings[key]

    def _add_variant(self, arguments: Sequence[Any]) -> Variant:
        layers, instance = self._identify(arguments)
        added = instance.added_inputs(arguments)
        retrace = dynamo.Retrace(self.module, self.unpacked(arguments))
        with retrace.active():
            compiled = self._compile(layers, [*retrace.inputs, *dynamo.fake_constant_shapes(added)])
        variant = Variant(*compiled, accepts=retrace.guard())
        self.variants.setdefault(layers.plan, []).append(variant)
        return variant
