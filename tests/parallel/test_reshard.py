import itertools

import pytest
import torch
import torch.nn.functional as F

import abreast
from tests.oracles.plain import assert_close, device, rank, seeded, size
from tests.support.pool import every_transport, on


def check_reshard(layer, shape, split_axis, concat_axis, dtype=torch.float64):
    """The whole is split along `concat_axis` before, and along `split_axis` after."""
    whole = torch.arange(torch.Size(shape).numel(), dtype=torch.int32, device=device()).view(shape)
    whole = whole.add_(1 << 29).view(dtype) if dtype == torch.float32 else whole.to(dtype)  # all distinct

    def own(tensor, axis):
        return tensor.tensor_split(size(), axis)[rank()]

    x = own(whole, concat_axis).requires_grad_()
    y = layer(x, split_axis, concat_axis)
    assert torch.equal(y, own(whole, split_axis))
    y.backward(-own(whole, split_axis))
    assert torch.equal(x.grad, -own(whole, concat_axis))


@pytest.mark.sampled
@on(1, 2, 3, 4)
@every_transport
def test_any_two_axes(transport):
    with abreast.Run(sequence_parallel=size(), transport=transport) as run:
        layer = abreast.ReshardLayer(run.sequence_group)
        for split_axis, concat_axis in itertools.permutations(range(4), 2):
            check_reshard(layer, (2, 7, 5, 12), split_axis, concat_axis - 4)
        for batch, first in itertools.product((1, 2), (False, True)):
            lead, length_axis = ((48, batch), 0) if first else ((batch, 48), 1)
            check_reshard(layer, (*lead, 24), 2, length_axis)
            check_reshard(layer, (*lead, 12, 4), length_axis, 2)


@on(pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow))
def test_long_sequence_on_the_default_group():
    check_reshard(abreast.ReshardLayer(), (1, 16_384, 64, 32), 1, 2, torch.float32)


@on(2)
def test_group_of_one_and_same_axis():
    x = torch.arange(4, device=device())[None] + 10 * rank()
    assert abreast.ReshardLayer()(x, 1, 1).tolist() == [[[0, 1, 10, 11]], [[2, 3, 12, 13]]][rank()]
    with abreast.Run() as run:
        assert torch.equal(abreast.ReshardLayer(run.sequence_group)(x, 0, 1), x)


@on(3)
def test_errors_reach_every_worker():
    layer, ones = abreast.ReshardLayer(), lambda *shape: torch.ones(shape, device=device())
    with pytest.raises(ValueError, match="does not divide the 3"):
        abreast.Run(sequence_parallel=2)
    with pytest.raises(ValueError, match="split_axis=3 is out of range"):
        layer(ones(2, 3, 4), 3 if rank() == 1 else 1)
    with pytest.raises(ValueError, match=r"\(2, 3, 4\) .* on worker 0 but \(2, 4, 4\) .* on worker 1"):
        layer(ones(2, 3 + rank(), 4))
    with pytest.raises(ValueError, match="must agree"):
        abreast.sequence_attention(*[ones(1, 2 + rank(), 3, 4)] * 3)
    with pytest.raises(ValueError, match="a multiple"):
        abreast.sequence_attention(ones(1, 3, 3, 4), ones(1, 2, 3, 4), ones(1, 2, 3, 4))
    with pytest.raises(ValueError, match="whole sequence"):
        abreast.sequence_attention(*[ones(1, 2, 3, 4)] * 3, attn_mask=ones(3, 3))


@on(3)
def test_split_inputs():
    ids = torch.arange(8 * 4096).view(8, 4096)
    parts = abreast.split_inputs_sequence_dim({"ids": ids, "rest": [-ids, None]})
    expected = ids[:, [0, 1366, 2731][rank()] : [1366, 2731, 4096][rank()]]
    assert_close(parts, {"ids": expected, "rest": [-expected, None]}, 0)
    assert parts["ids"].is_contiguous() and abreast.split_inputs_sequence_dim(None) is None
    assert torch.equal(abreast.split_inputs_sequence_dim(ids, rank=1, degree=2), ids[:, 2048:])


@pytest.mark.sampled
@on(1, 2, 4)
@pytest.mark.parametrize("mode", ["full", "causal", "padding", "causal padding", "bias by head", "cross"])
def test_attention_equals_unsplit(transport, mode):
    cases = [(7, 4, 4), (10, 7, 7), (10, 8, 2), (9, 6, 3), (8, 1, 1), (3, 3, 1)]
    with abreast.Run(sequence_parallel=size(), transport=transport) as run:
        for length, heads, key_heads in cases:
            keys, generator = length + 2 * (mode == "cross"), seeded(1)
            shapes = [
                (2, heads, length, 4),
                (2, key_heads, keys, 4),
                (2, key_heads, keys, 5),
                (2, heads, length, 5),
            ]
            *whole, slope = (torch.randn(shape, generator=generator).to(run.device) for shape in shapes)
            mask = None
            if "padding" in mode:
                mask = (torch.arange(keys) < torch.tensor([keys, 2])[:, None])[:, None, None].to(run.device)
            elif "bias" in mode:
                mask = torch.randn(heads, length, keys, generator=generator).to(run.device)
            allowed = mask
            if "causal" in mode:
                allowed = torch.ones(length, keys, device=run.device).bool().tril() & (
                    True if mask is None else mask
                )

            def own(tensor):
                return tensor.detach().tensor_split(size(), 2)[rank()]

            parts = [own(tensor.requires_grad_()).requires_grad_() for tensor in whole]
            expected = F.scaled_dot_product_attention(*whole, allowed, scale=0.3, enable_gqa=True)
            options = {"is_causal": "causal" in mode, "attn_mask": mask, "scale": 0.3}
            actual = abreast.sequence_attention(*parts, group=run.sequence_group, **options)
            expected.backward(slope)
            actual.backward(own(slope))
            assert_close([actual, *(p.grad for p in parts)], [own(expected), *(own(t.grad) for t in whole)])


@on(2)
def test_causal_attention_builds_no_square_and_dropout_drops():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            for tensor in result if isinstance(result, tuple) else [result]:
                if isinstance(tensor, torch.Tensor) and tensor.dtype != torch.int8:
                    self.numel = max(self.numel, tensor.numel())
            return result

    query = torch.ones(1, 4, 512, 8, device=device(), dtype=torch.float32, requires_grad=True)
    with Largest() as largest:
        abreast.sequence_attention(query, query[:, :2], query[:, :2], is_causal=True).sum().backward()
    assert 0 < largest.numel < 1024 * 1024 / 8
    dropped = abreast.sequence_attention(query, query, query, dropout_p=0.5)
    assert 0.9 < dropped.mean() < 1.1 and dropped.std() > 0.01
