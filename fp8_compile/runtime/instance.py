"""One use of a compiled graph: a particular block's weights, state and records."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile._torch import dynamo
from fp8_compile.config import Config
from fp8_compile.diagnostics import sqnr
from fp8_compile.diagnostics.report import GemmRecord
from fp8_compile.graph.matches import Finding
from fp8_compile.graph.ops import Listener
from fp8_compile.graph.plan import EMPTY
from fp8_compile.numerics.accuracy import Measurement
from fp8_compile.runtime.layers import Layer, layer_of
from fp8_compile.runtime.planning import Layers
from fp8_compile.runtime.session import Progress, Session


@functools.cache
def _flag(value: bool, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, device=device)


class Instance:
    """Holds nothing of the model, so that the model can be freed."""

    def __init__(
        self,
        layers: Layers,
        parameters: dict[int, Tensor],
        config: Config,
        session: Session,
    ) -> None:
        self.plan, self.config, self.session = layers.plan, config, session
        self.layers = {
            index: layer_of(
                weight, next((d.slots[id(weight)] for d in layers.directories if weight in d), None)
            )
            for index, weight in parameters.items()
        }
        self.first = next(iter(self.layers.values()), None) or Layer()
        self.delayed = layers.plan.delayed_weights
        self.keys: list[tuple[Hashable, tuple[str, ...]]] = []
        self.listener = Listener(functools.partial(_receive, session, self.keys))
        self.progress = Progress()
        self.calls = 0
        self.measures = False
        self.is_only_recomputed = True

    def publish(self, layers: Layers, findings: Sequence[Finding]) -> None:
        """Enter this instance's GEMMs in the report."""
        records = []
        outcomes: dict[Hashable, dict[Hashable, int]] = {}
        weightless: Counter[Hashable] = Counter()
        for finding in findings:
            fqn = layers.fqn(finding.weight, finding.caller)
            if finding.weight is None:
                parameter = None
                site: Hashable = (self.first.number if self.layers else None, fqn, finding.gemm)
                weightless[site] += 1
                key = (site, weightless[site])
            else:
                name = layers.name(finding.weight, finding.caller)
                parameter, layer = name.parameter, self.layers.get(finding.weight)
                owner = layer.number if layer else parameter
                site = (owner, layers.names[finding.weight].index(name), finding.gemm)
                # A layer that is called twice has one record, unless the calls fare differently.
                seen = outcomes.setdefault(site, {})
                key = (site, seen.setdefault(finding.reason, len(seen)))
            record = GemmRecord(
                fqn, finding.gemm, finding.shape, finding.reason is None, finding.reason,
                parameter, finding.recipe, finding.kernel,
            )  # fmt: skip
            # One empty batch says nothing about how the layer runs.
            if finding.reason != EMPTY or key not in self.session.ledger.records:
                self.session.ledger.enter(key, record)
            self.keys.append((key, finding.roles))
            records.append(record)
        self.progress = self.session.announce(layers, records, self.config)

    def added_inputs(self, arguments: Sequence[Any]) -> list[Tensor]:
        """What `Plan.added_inputs` names, for this call."""
        added: list[Tensor] = []
        for index in self.delayed:
            added += self.layers[index].state(arguments[index].device)
        if added:
            added.append(_flag(not dynamo.in_backward(), added[0].device))
        if self.plan.debug_sqnr:
            # A recomputed output was measured when it was first computed.
            forward = self.measures and not dynamo.in_backward()
            with torch.inference_mode(False):
                added.append(self.listener.ticket(forward=forward, backward=self.measures))
        return added

    def begin_call(self) -> None:
        self.calls += 1
        if self.calls == 2:
            self.session.conclude(self.progress)
        if not self.plan.debug_sqnr:
            return
        # Reentrant checkpointing runs its training graph only as a recomputation.
        self.is_only_recomputed &= dynamo.in_backward()
        if self.is_only_recomputed or not dynamo.in_backward():
            steps, training = self.first.calls, torch.is_grad_enabled()
            self.measures = steps[training] % self.config.debug_sqnr == 0
            steps[training] += 1


def _receive(
    session: Session,
    keys: list[tuple[Hashable, tuple[str, ...]]],
    index: int,
    measurement: Measurement,
) -> None:
    sqnr.add(session.ledger, *keys[index], measurement)
