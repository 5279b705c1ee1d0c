"""Two and three Gloo processes, on the loopback device, against one process."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from ranks import from_manual, needs_distributed, on_two_and_three_ranks  # noqa: E402
from torch_checks import leaves, normal  # noqa: E402

import verglas.torch as vt  # noqa: E402

dist = torch.distributed
TOKENS, EXPERTS = 30, 6
SPLITS = {2: [(15, 15), (0, 30)], 3: [(10, 10, 10), (13, 0, 17)]}
# With the second, only the first rank's experts get tokens; with the third, none does.
INDEX_RANGES = [(-1, EXPERTS + 1), (0, 2), (EXPERTS, EXPERTS + 1)]


def results(function, indices, tensors, d_y, **options):
    x, weights, gate_up, down, gate_up_bias, down_bias = tensors = leaves(tensors)
    y = function(x, indices, weights, gate_up, down, gate_up_bias=gate_up_bias, down_bias=down_bias, **options)
    return [y, *torch.autograd.grad(y, tensors, d_y)]


def check_the_manual(group, rank, size):
    x, logits, gate_up, down = normal("cpu", (5, 8), (5, 12), (12, 10, 8), (12, 8, 5))
    weights, indices = logits.softmax(1).topk(8)
    y = from_manual("feed_forward")(x, lambda _: logits, gate_up.chunk(size)[rank], down.chunk(size)[rank], group)
    torch.testing.assert_close(y, vt.moe(x, indices, weights, gate_up, down), atol=1e-4, rtol=1e-5)


def check_group(group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    check_the_manual(group, rank, size)
    shapes = (TOKENS, 8), (TOKENS, 8), (TOKENS, 3), (EXPERTS, 10, 8), (EXPERTS, 8, 5), (EXPERTS, 10), (EXPERTS, 8)
    d_y, *tensors = normal("cpu", *shapes)
    for counts in SPLITS[size]:

        def mine(x, counts=counts):
            return x.split(counts if len(x) == TOKENS else EXPERTS // size)[rank]

        for low, high in INDEX_RANGES:
            indices = torch.randint(low, high, (TOKENS, 3), generator=torch.Generator().manual_seed(0))
            expected = results(vt.moe, indices, tensors, d_y, activation="geglu")
            own = mine(indices), map(mine, tensors), mine(d_y)
            actual = results(vt.expert_parallel_moe, *own, activation="geglu", group=group)
            torch.testing.assert_close(actual, [mine(x) for x in expected], atol=1e-4, rtol=1e-5)

    x, weights, gate_up, down = tensors[:4]
    with pytest.raises(ValueError, match=r"the ranks hold \[1, 2.* experts"):
        vt.expert_parallel_moe(x, indices, weights, gate_up[: rank + 1], down[: rank + 1], group=group)


@needs_distributed
def test_ranks_give_the_outputs_and_gradients_of_one_process(tmp_path):
    on_two_and_three_ranks(check_group, tmp_path)
