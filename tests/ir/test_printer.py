"""The text of `Explanation.graph`, which users snapshot."""

import torch
from torch import nn

import fp8_compile
from tests.support import gpu_cases
from tests.support.backends import TENSORWISE


class Einsum(nn.Linear):
    def forward(self, x):
        return torch.einsum("bsk,nk->bsn", x, self.weight)


def test_a_stored_weight_is_declared_as_its_gemm_takes_it():
    def declared(model):
        graph = fp8_compile.explain(
            model, torch.randn(2, 16, 48, requires_grad=True), options=TENSORWISE
        ).graph
        return [line for line in graph.splitlines() if line.startswith("0.weight")]

    def build():
        return nn.Sequential(Einsum(48, 32, bias=False)), None

    assert declared(gpu_cases.stored(build)[0]) == declared(build()[0]) == ["0.weight: f32[48, 32]"]
