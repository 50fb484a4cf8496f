"""The default for experts: one guessed scale in e4m3 for each, and what a wrong one costs."""

import pytest
import torch

import fp8_compile
from fp8_compile.kernels import cast
from fp8_compile.runtime.layers import layer_of
from tests.passes.test_expert_histories import step
from tests.passes.test_experts import BF16, Experts
from tests.support import interpreter, oracle
from tests.support.backends import AUTO, Interpreted, quick
from tests.support.turns import thorough

UNWRITTEN = 0x7F  # a NaN, which these casts never give


@pytest.mark.parametrize("sizes", [(70, 0, 3, 130, 64), thorough((65,) * 5)])
@torch.no_grad()
def test_wrong_guesses_repeat_only_their_experts_rows_and_change_no_result(sizes, monkeypatch):
    monkeypatch.setattr(cast, "_RECAST_PROGRAMS", 3)  # so that each takes several turns
    model, x = Experts(5, 80, 16), torch.randn(sum(sizes), 80, dtype=BF16)
    given = x, torch.tensor(sizes).cumsum(0).int()
    given = (x.view(5, -1, 80),) if len(set(sizes)) == 1 else given
    compiled, repeated = Interpreted(model, recipe="speculative_e4m3"), []
    launcher = compiled.kernel

    def watching(name, source):
        launch = launcher(name, source)
        names = interpreter.load_kernel(name, source, compiled.chip).fn.arg_names

        def watched(*arguments, **options):
            data = arguments[names.index("data_q0_0_j0")].view(torch.uint8)
            guessed = data.clone()
            data.fill_(UNWRITTEN)
            launch(*arguments, **options)
            repeated.append((data != UNWRITTEN).any(1))
            data.copy_(guessed.where(data == UNWRITTEN, data))

        return watched if name.startswith("fp8_recast") else launch

    compiled.kernel = watching
    first, experts = compiled(*given), torch.arange(5).repeat_interleave(torch.tensor(sizes))
    for wrong in ([], [3], [0, 1, 4]):
        for guesses in layer_of(model.weight).all("guesses"):
            if guesses.dim() == 3:
                guesses[0, 0, wrong] = torch.tensor(1e6).view(torch.int32)
        assert torch.equal(compiled(*given), first)
        assert torch.equal(repeated[-1], torch.isin(experts, torch.tensor(wrong)))


def test_each_gemm_is_within_2_db_of_rowwise_with_uneven_tokens_and_empty_experts():
    """As in a trained mixture, gradients' norms span decades and some channels are outliers."""
    torch.manual_seed(0)
    model, ends = Experts(6, 64, 48), torch.tensor([300, 300, 301, 340, 340, 512]).int()
    model.weight.data.normal_()
    x, grad = (
        torch.randn(512, width) * torch.randn(width).exp() * torch.randn(512, 1).mul(spread).exp()
        for width, spread in ((64, 1.0), (48, 2.0))
    )
    x[7, 3] = 3000  # a massive activation
    given = x.to(BF16).requires_grad_(), ends, (1e-5 * grad).to(BF16)
    runs = model, quick(model, **AUTO), quick(model, recipe="rowwise")
    results = list(zip(*(step(model, run, *given) for run in runs), strict=True))
    for exact, ours, rowwise in results:
        assert 35 > oracle.sqnr(exact, ours) > oracle.sqnr(exact, rowwise) - 2 > 20
    # The massive activation costs the small tokens of its own expert some bits, and no other's.
    exact, ours, rowwise = (y[300:] / x[300:].norm(dim=1, keepdim=True) for y in results[0])
    assert oracle.sqnr(exact, ours) > oracle.sqnr(exact, rowwise) - 2


def test_advice_keeps_it_in_place_of_tensorwise():
    model, x = Experts(depth=48), torch.randn(4, 32, 48, dtype=BF16, requires_grad=True)
    advice = fp8_compile.advise(model, x, loss_fn=lambda y: y.float().square().mean(), reserve=0)
    assert {gemm.recipe for gemm in advice.report.gemms} == {"speculative_e4m3"}
