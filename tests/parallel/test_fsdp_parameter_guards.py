"""What scripts do to a model's weights, done to sharded and to empty ones."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast import AbreastError
from tests.oracles.layouts import SHARDED, SPLIT, Net, causal_model, layouts, same_as_plain, whole
from tests.oracles.plain import Plain, assert_close, device, mse, samples
from tests.support.pool import call, on

BOTH = layouts((3, SHARDED), (4, SPLIT | SHARDED, pytest.mark.slow))


def initialise_again(run):
    model = run.prepare(Net().to(device()))
    torch.manual_seed(5)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.reset_parameters()
    with torch.no_grad():
        model.head.weight.add_(torch.randn_like(model.head.weight))
    return model


def load_plain_state(run):
    batch, states = samples(4)[:], []
    for each in (Plain(), run):
        model = Net(len(states))
        model, optimizer = each.prepare(model, torch.optim.AdamW(model.parameters(), 0.1))
        if states:
            model.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])
        each.backward(mse(model, [tensor.to(each.device) for tensor in batch]))
        optimizer.step()
        states = [model.state_dict(), optimizer.state_dict()]
    return model


class SideEffects(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(5, 5), nn.Parameter(torch.rand(5))

    def forward(self, x, penalties):
        penalties.append(x.square().mean())
        hidden = self.layer(x)
        self.stored = (hidden * self.scale).square().mean()
        return hidden


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(SideEffects() for _ in range(3))
        self.deviation = nn.Parameter(torch.rand(5) + 1)
        self.tp_plan = {}

    def forward(self, x, penalties):
        for block in self.blocks:
            x = block(x, penalties)
        return torch.distributions.Normal(x, self.deviation), self.deviation


def take_losses_from_elsewhere(run):
    """From a list that the blocks fill, from what they store, and from a parameter that is returned."""
    model, loader = run.prepare(Policy(), DataLoader(samples(11), 6))
    for x, _ in loader:
        distribution, deviation = model(x, penalties := [])
        loss = sum(penalties) + sum(block.stored for block in model.blocks)
        run.backward(loss + deviation.square().sum() - distribution.log_prob(x).mean())
        model(x, [])
        inputs = [model.blocks[0].layer.weight] if torch.__version__ >= "2.13" else None
        model.blocks[1].stored.backward(inputs=inputs)
    return [p.grad for p in model.parameters()], torch.tensor(float(f"{model.deviation.grad.norm():.5f}"))


def move_to_where_it_is(run):
    model = Net()
    model, optimizer, loader = run.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(samples(11), 4)
    )
    for batch in loader:
        run.backward(mse(model.to(run.device), batch))
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def take_sums_for_numbers_and_draw(run):
    weight = run.prepare(Net().to(device())).blocks[1].down.weight
    torch.manual_seed(5)
    weight.add_(F.dropout(weight), alpha=weight.norm())
    weight.addcmul_(torch.bernoulli(weight.sigmoid()), torch.randint_like(weight, 9), value=weight.sum())
    return weight, torch.tensor([range(99)[(weight > 0).sum()], *(row.sum() for row in (weight, -weight))])


def go_on_after_errors(run):
    def fail(*_):
        raise MemoryError

    model = Net()
    model, optimizer, loader = run.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(samples(12), 6)
    )
    for batch in loader:
        with model.blocks[2].up.register_forward_hook(fail), pytest.raises(MemoryError):
            mse(model, batch)
        with torch.no_grad():
            model.head.weight.mul_(0.9)
        output = model.head.register_forward_hook(lambda _, args, y: y.register_hook(fail) and None)
        with output, pytest.raises(MemoryError):
            run.backward(mse(model, batch))
        optimizer.zero_grad()
        run.backward(mse(model, batch))
        run.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@pytest.mark.sampled
@BOTH
@pytest.mark.parametrize(
    "habit",
    [
        initialise_again,
        move_to_where_it_is,
        load_plain_state,
        take_losses_from_elsewhere,
        take_sums_for_numbers_and_draw,
        go_on_after_errors,
    ],
)
def test_as_on_a_plain_model(workers, options, habit):
    call(workers, same_as_plain, habit, options)


def with_a_buffer(seed):
    model = Net(seed)
    model.register_buffer("count", torch.tensor(seed))
    return model


def save_and_edit(options):
    with abreast.Run(**options) as run:
        model, calls = run.prepare(with_a_buffer(0)), []
        for weights in (model.blocks[1].up.weight, copy.deepcopy(model.state_dict())):
            with pytest.raises(AbreastError, match="only one worker's part"):
                torch.save(weights, io.BytesIO())
        with run.gathered(model):
            model.head.register_forward_hook(lambda *_: calls.append(1))
            if run.is_main:
                model.load_state_dict(with_a_buffer(1).state_dict())
                torch.save(model.state_dict(), io.BytesIO())
        assert_close(whole(model), whole(with_a_buffer(1)))
        x = samples(4)[:][0]
        assert_close(model(x.to(run.device)), Net(1)(x))
        assert calls == [1]
        with pytest.raises(AbreastError, match=r"up\.weight was added, removed, tied"), run.gathered(model):
            model.blocks[1].up.weight = model.blocks[0].up.weight


@BOTH
def test_saving_a_part_is_refused_and_edits_are_kept(workers, options):
    call(workers, save_and_edit, options)


def awkward_model():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    modules = [nn.TransformerEncoder(layer, 2), nn.LSTM(4, 2), nn.Linear(2, 2), nn.Linear(2, 2)]
    modules[2].bias = modules[3].bias = nn.Parameter(torch.ones(2))
    return nn.ModuleList(modules).eval()


@on(3)
@pytest.mark.parametrize("options", [SHARDED, {"shard_optimizer": True}], ids=str)
def test_empty_parameters_that_are_copied_tied_or_initialised_by_the_script(options):
    with abreast.empty_parameters():
        model = awkward_model()
    plain, x = awkward_model(), torch.ones(1, 3, 4)
    with abreast.Run(**options) as run:
        with pytest.raises(ValueError, match="still empty"):
            run.prepare(model, torch.optim.Adagrad(model.parameters()))
        model, _ = run.prepare(model, torch.optim.AdamW(model.parameters()))
        assert model[2].bias is model[3].bias
        model[:3].load_state_dict(plain[:3].state_dict())
        with pytest.raises(AbreastError, match=r"3\.weight has no values"):
            model[0](x.to(run.device))
        nn.init.zeros_(model[3].weight)
        assert_close(model[1](model[0](x.to(run.device)))[0], plain[1](plain[0](x))[0])


@on(1)
def test_a_buffer_that_was_made_from_an_empty_parameter():
    with abreast.empty_parameters():
        model = nn.Linear(2, 2)
        model.register_buffer("steps", torch.arange(2, device=model.weight.device), persistent=False)
    with abreast.Run() as run, pytest.raises(ValueError, match="the buffer steps has no values"):
        run.prepare(model)


@on(3)
def test_lora_on_an_empty_base(tmp_path):
    import peft

    def adapted(base):
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))

    plain, ids = causal_model("llama"), torch.arange(8)[None]
    with abreast.Run(**SHARDED) as run:
        if run.is_main:
            plain.save_pretrained(tmp_path)
        with abreast.empty_parameters():
            model = causal_model("llama")
        model = run.prepare(adapted(model))
        run.load_weights(model, tmp_path)
        assert_close(model(ids.to(run.device)).logits, plain(ids).logits)
        (plain := adapted(plain)).load_state_dict(whole(model))
        run.backward(model(ids.to(run.device), labels=ids.to(run.device)).loss)
        plain(ids, labels=ids).loss.backward()
        gradients = [[p.grad for p in each.parameters() if p.requires_grad] for each in (model, plain)]
        assert_close(whole(gradients[0]), gradients[1], 1e-6)
        assert gradients[1][1].any()
