"""The callable that Dynamo gets back.

Dynamo reuses one graph for identical blocks. Which block is calling is known only from the weights
passed in, so each call looks up its instance by them, and runs the variant compiled for its plan.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fp8_compile import pipeline
from fp8_compile._torch import dynamo
from fp8_compile.config import Config
from fp8_compile.graph.matches import Finding
from fp8_compile.graph.plan import Plan
from fp8_compile.runtime.instance import Instance
from fp8_compile.runtime.planning import Layers, plan_layers
from fp8_compile.runtime.session import Session
from fp8_compile.targets import Target


@dataclass(frozen=True)
class Variant:
    run: Callable[..., Any]
    findings: list[Finding]
    # Dynamo guards the first variant. Later ones are compiled behind its back and guard themselves.
    accepts: Callable[[Sequence[Any]], bool] = lambda arguments: True


@dataclass(frozen=True)
class Binding:
    instance: Instance
    variants: list[Variant]
    epoch: int
    weights: list[weakref.ref[Any]]  # each drops this binding when its weight is freed


class CompiledGraph:
    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        config: Config,
        compiler: Callable[[Layers], pipeline.Compiler],
        session: Session,
        target: Target | None = None,
    ) -> None:
        self.module, self.config, self.compiler = module, config, compiler
        self.session, self.target = session, target
        self.inputs = dynamo.describe_inputs(module)
        self.parameters = [i for i, x in enumerate(self.inputs) if x.is_weight and x.is_parameter]
        self.bindings: dict[tuple[int, ...], Binding] = {}

        arguments = dynamo.real_inputs(module, examples)
        layers, instance = self._identify(arguments)
        self.fake_added = dynamo.fake_constant_shapes(instance.added_inputs(arguments))
        self.first = Variant(*self._compile(layers, [*examples, *self.fake_added]))
        self.variants: dict[Plan, list[Variant]] = {layers.plan: [self.first]}

    def __call__(self, *arguments: Any) -> Any:
        key = tuple([id(arguments[index]) for index in self.parameters])
        binding = self.bindings.get(key)
        if binding is None or binding.epoch != self.session.epoch:
            if dynamo.is_tracing():
                return self.first.run(*arguments, *self.fake_added)
            binding = self.bindings[key] = self._bind(key, arguments)
        variant = next((each for each in binding.variants if each.accepts(arguments)), None)
        variant = variant or self._add_variant(arguments)
        binding.instance.begin_call()
        return variant.run(*arguments, *binding.instance.added_inputs(arguments))

    def _identify(self, arguments: Sequence[Any]) -> tuple[Layers, Instance]:
        layers = plan_layers(self.inputs, arguments, self.config, self.target)
        parameters = {index: arguments[index] for index in self.parameters}
        return layers, Instance(layers, parameters, self.config, self.session)

    def _compile(
        self, layers: Layers, inputs: Sequence[Any]
    ) -> tuple[Callable[..., Any], list[Finding]]:
        return pipeline.compile_graph(self.module, inputs, layers.plan, self.compiler(layers))

    def _bind(self, key: tuple[int, ...], arguments: Sequence[Any]) -> Binding:
        layers, instance = self._identify(arguments)
        variants = self.variants.setdefault(layers.plan, [])
        findings = (variants[0] if variants else self._add_variant(arguments)).findings
        if (old := self.bindings.get(key)) and old.variants is variants:
            instance.sampler = old.instance.sampler  # it counts steps, and one may be under way
        instance.publish(layers, findings, returns=not dynamo.ends_in_graph_break(self.module))
        bindings = self.bindings
        weights = [
            weakref.ref(arguments[index], lambda _: bindings.pop(key, None))
            for index in self.parameters
        ]
        return Binding(instance, variants, self.session.epoch, weights)

    def _add_variant(self, arguments: Sequence[Any]) -> Variant:
        layers, instance = self._identify(arguments)
        added = instance.added_inputs(arguments)
        retrace = dynamo.Retrace(self.module, arguments)
        with retrace.active():
            compiled = self._compile(layers, [*retrace.inputs, *dynamo.fake_constant_shapes(added)])
        variant = Variant(*compiled, accepts=retrace.guard())
        self.variants.setdefault(layers.plan, []).append(variant)
        return variant
