import pytest
import torch
from torch import nn

import abreast
from tests.oracles.plain import Plain, assert_close, everyone, mlp, mse, same_as_plain, shuffled, snapshot
from tests.support.pool import every_transport, on


class Normalised(torch.optim.SGD):
    """A subclass of an element-wise optimizer that is not element-wise itself."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad / parameter.grad.norm(), alpha=0.05)


OPTIMIZERS = {
    **{
        name: getattr(torch.optim, name)
        for name in ("Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam")
    },
    **{name: getattr(torch.optim, name) for name in ("RMSprop", "Rprop", "Adafactor")},
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True, amsgrad=True),
    "foreach": lambda parameters: torch.optim.Adam(parameters, foreach=True),
    "groups": lambda ps: torch.optim.SGD(
        [{"params": ps[:1], "lr": 0.3}, {"params": ps[1:]}], 0.1, momentum=0.9
    ),
    "Muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2]),
    "unknown": Normalised,
}


@pytest.mark.sampled
@on(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_a_checkpoint_in_between(transport, name, tmp_path):
    def epoch(run, model, optimizer, loader):
        for batch in loader:
            run.backward(mse(model, batch))
            optimizer.step()
            model.zero_grad()

    def make():
        model = mlp(20)
        return model, OPTIMIZERS[name](list(model.parameters())), shuffled()

    plain = make()
    for _ in range(2):
        epoch(Plain(), *plain)
        with abreast.Run(transport=transport, shard_optimizer=True) as run:
            parts = run.prepare(*make())
            run.load(tmp_path, missing_ok=True)
            epoch(run, *parts)
            run.save(tmp_path)
    assert_close(snapshot(parts[0]), snapshot(plain[0]), 1e-4 if name == "Muon" else 1e-9)  # it uses bfloat16


@on(3)
@every_transport
def test_code_between_steps_sees_and_edits_the_whole(transport):
    def train(run):
        model = mlp(20)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        average = torch.zeros_like(model[2].weight, device=run.device)
        model, optimizer, loader = run.prepare(model, optimizer, shuffled())
        cached = model.state_dict()
        optimizer.register_step_post_hook(lambda *_: average.lerp_(cached["2.weight"], 0.5))
        for batch in loader:
            run.backward(mse(model, batch))
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            model[0].weight.grad = model[0].weight.grad.T.contiguous().T * 2
            optimizer.step()
            optimizer.zero_grad()
            model[2].weight.data.mul_(0.9)
            model[0].weight.data = model[0].weight.data.clamp(-0.3, 0.3)
        return model, average

    same_as_plain(train, transport=transport, shard_optimizer=True)


@on(3)
def test_weights_stay_views_of_the_users_flat_vector(transport):
    def train(run):
        model = mlp(20)
        model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters(), 0.05), shuffled())
        vector = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(vector, model.parameters())
        for batch in loader:
            run.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            vector.mul_(0.9)
        return model, vector

    same_as_plain(train, transport=transport, shard_optimizer=True)


@on(2, 3, 4)
def test_state_is_shared_out_evenly_and_weights_save_alone(tmp_path):
    from safetensors.torch import save_file

    with abreast.Run(shard_optimizer=True) as run:
        model = mlp(300)
        model, optimizer = run.prepare(model, torch.optim.Adam(model.parameters()))
        run.backward(sum(parameter.sum() for parameter in model.parameters()))
        optimizer.step()
        own = sum(t.untyped_storage().nbytes() for state in optimizer.state.values() for t in state.values())
        whole = 2 * sum(parameter.nbytes for parameter in model.parameters())
        assert own <= whole * (1 / run.world_size + 0.01) and sum(everyone(own)) >= whole
        save_file(model.state_dict(), tmp_path / f"{run.rank}.safetensors")
        assert all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())
        with pytest.raises(abreast.AbreastError, match=r"run\.save"):
            optimizer.state_dict()
        with pytest.raises(abreast.AbreastError, match="LBFGS couples all parameters"):
            run.prepare(torch.optim.LBFGS(model.parameters()))
