"""Which recipes round a token alike in every batch, as docs/guides/post-training.md says."""

import pytest
import torch
from torch import nn

from tests.support.backends import quick

BY_TOKEN = ["rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]


@pytest.mark.parametrize("recipe", [*BY_TOKEN, "tensorwise", "speculative", "auto"])
@torch.no_grad()
def test_a_token_is_independent_of_its_batch_only_under_its_own_scales(recipe):
    compiled, x = quick(nn.Linear(128, 32), recipe=recipe), torch.randn(16, 128)
    among_larger = torch.cat([x[:1], x[1:] * 3000])
    assert torch.equal(compiled(x)[0], compiled(among_larger)[0]) == (recipe in BY_TOKEN)
