"""One use of a compiled graph: a particular block's weights, state and records."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch import dynamo
from fp8_compile._torch.recompiles import CompiledFunction
from fp8_compile.analysis.findings import Finding
from fp8_compile.config import Config
from fp8_compile.diagnostics.choices import Chosen
from fp8_compile.diagnostics.records import GemmRecord
from fp8_compile.numerics.history import window
from fp8_compile.runtime.layers import Layer, layer_of
from fp8_compile.runtime.notices import Progress
from fp8_compile.runtime.planning import Layers
from fp8_compile.runtime.sampling import Sampler
from fp8_compile.runtime.session import Session


@functools.cache
def _flag(value: bool, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, device=device)


class Instance:
    """Holds nothing of the model, so that the model can be freed."""

    def __init__(
        self, layers: Layers, parameters: dict[int, Tensor], config: Config, session: Session
    ) -> None:
        self.plan, self.config, self.session = layers.plan, config, session
        self.layers = {}
        for index, weight in parameters.items():
            slots = (each.slot(weight) for each in layers.directories if weight in each)
            self.layers[index] = layer_of(weight, next(slots, None))
            self.layers[index].is_compiled = True
        self.first = next(iter(self.layers.values()), None) or Layer()
        self.delayed, self.speculative = self.plan.delayed_weights, self.plan.speculative_weights
        self.states: list[Tensor] = []
        self.states_as_of: int | None = None
        self.sampler = Sampler(config.debug_sqnr, session)
        self.records: list[tuple[Hashable, GemmRecord]] = []
        self.chosen: dict[Hashable, Chosen] = {}  # by the records' keys
        self.function: CompiledFunction | None = None
        self.progress = Progress(config)
        self.token = object()
        self.has_run = False

    def publish(
        self,
        layers: Layers,
        findings: Sequence[Finding],
        function: CompiledFunction | None,
        returns: bool,
    ) -> None:
        self.function = function
        self.records = list(self._records(layers, findings))
        keys = [key for key, _ in self.records]
        self.sampler.gemms = list(zip(keys, (each.roles for each in findings), strict=True))
        self.chosen = {
            key: Chosen(self.config, layers.choice(each.weight, each.caller).recipe)
            for key, each in zip(keys, findings, strict=True)
            if each.weight is not None
        }
        self._enter()
        self._count_misses(zip(keys, findings, strict=True))
        records = [record for _, record in self.records]
        self.progress = self.session.notices.announce(layers, records, self.config, returns)

    def _enter(self) -> None:
        self.first.reported_by = self.token
        for key, record in self.records:
            self.session.ledger.enter(key, record, self.function)
        self.session.ledger.chosen.update(self.chosen)

    def _count_misses(self, findings: Iterable[tuple[Hashable, Finding]]) -> None:
        ledger = self.session.ledger
        for key, finding in findings if self.session.is_real_run else ():
            if finding.kernel and finding.weight in self.speculative:
                layer = self.layers[finding.weight]
                for guesses in layer.all("guesses") if layer.counted_for is not ledger else ():
                    guesses.data[:, 1:] = 0
                layer.counted_for = ledger
                ledger.misses[key] = functools.partial(layer.misses, finding.roles)

    def _records(
        self, layers: Layers, findings: Sequence[Finding]
    ) -> Iterator[tuple[Hashable, GemmRecord]]:
        outcomes: dict[Hashable, dict[Hashable, int]] = {}
        weightless: Counter[Hashable] = Counter()
        for finding in findings:
            fqn = layers.fqn(finding.weight, finding.caller)
            gathers, why = finding.gathers, None
            if finding.weight is None:
                parameter = None
                site: Hashable = (self.first.number if self.layers else None, fqn, finding.gemm)
                weightless[site] += 1
                key = (site, weightless[site])
            else:
                name = layers.name(finding.weight, finding.caller)
                parameter, layer = name.parameter, self.layers.get(finding.weight)
                if (
                    layer
                    and layer.plain_gather
                    and "weight" in finding.roles
                    and not finding.reason
                ):
                    gathers = gathers | {"weight": f"high precision: {layer.plain_gather}"}
                if finding.recipe:
                    why = layers.choice(finding.weight, finding.caller).chosen_because
                owner = layer.number if layer else parameter
                site = (owner, layers.names[finding.weight].index(name), finding.gemm)
                # A layer that is called twice has one record, unless the calls fare differently.
                seen = outcomes.setdefault(site, {})
                key = (site, seen.setdefault(finding.reason, len(seen)))
            seconds, bf16_seconds = finding.modelled or (None, None)
            modelled_on = self.plan.roofline.name if self.plan.roofline and seconds else None
            yield key, GemmRecord(
                fqn, finding.gemm, finding.shape, bool(finding.kernel), finding.reason,
                parameter, finding.recipe, finding.kernel, gathers, storage=finding.storage,
                overlap=finding.overlap, chosen_because=why, bits=finding.bits,
                modelled_on=modelled_on, modelled_seconds=seconds,
                modelled_bf16_seconds=bf16_seconds,
            )  # fmt: skip

    def begin_call(self) -> None:
        if self.first.reported_by is not self.token:  # another graph has run these layers since
            self._enter()
        if not self.progress.is_concluded:
            # Running again in a later call of the model means that all of it has run.
            if dynamo.mark_call(self.token) and self.has_run:
                self.session.notices.conclude(self.progress)
            self.has_run = True
        if self.plan.debug_sqnr:
            self.sampler.begin_call()

    def _steps(self, weight: int) -> int:
        """How far back the recipes of this weight look."""
        recipes = (choice.recipe for choice in dict(self.plan.weights)[weight])
        return max((window(recipe.delayed) for recipe in recipes if recipe.delayed), default=0)

    def added_inputs(self, arguments: Sequence[Any]) -> list[Tensor]:
        """What `Plan.added_inputs` names, for this call."""
        if self.states_as_of != Layer.moves and (self.delayed or self.speculative):
            self.states = [
                self.layers[i].state(kind, arguments[i].device, experts, self._steps(i))
                for kind, i, experts in self.plan.state_inputs
            ]
            self.states_as_of = Layer.moves
        added = self.states
        if self.delayed:
            added = [*added, _flag(not dynamo.in_backward(), self.states[0].device)]
        return [*added, self.sampler.ticket()] if self.plan.debug_sqnr else added
