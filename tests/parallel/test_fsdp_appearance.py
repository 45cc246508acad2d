"""A sharded model looks like the plain one to other libraries, or says what it cannot do."""

import copy
import inspect
import io
import json

import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import abreast
from tests.oracles.layouts import SHARDED, SPLIT, Net, causal_model, layouts, same_as_plain, whole
from tests.oracles.plain import Plain, assert_close, device, mse, samples
from tests.support.pool import call, on


def identities(model):
    kinds = map(type, model.modules())
    return [(kind.__name__, str(kind), kind.__doc__, inspect.getfile(kind)) for kind in kinds]


@on(3)
@pytest.mark.parametrize("by_user", [False, True])
def test_classes_keep_their_names_and_what_is_filed_under_them(by_user):
    plain, model = causal_model("llama").model.to(device()), causal_model("llama").model
    with abreast.Run(timeout=30, shard_parameters=not by_user) as run:
        for module in [*model.layers, model] if by_user else []:
            fully_shard(module)
        run.prepare(model)
        assert identities(model) == identities(plain) and repr(model) == repr(plain)
        ids = torch.tensor([[3, 4 + run.rank]], device=run.device)
        with torch.no_grad():
            actual, expected = (each(ids, output_hidden_states=True).hidden_states for each in (model, plain))
        assert len(actual) == 3
        assert_close(actual, expected)


def averaged(run, late=False):
    model = Net()
    average = None if late else AveragedModel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(samples(23), 7))
    if late and isinstance(run, Plain):
        average = AveragedModel(model)
    elif late:
        with pytest.raises(abreast.AbreastError, match=r"AveragedModel.*inside run\.gathered"):
            AveragedModel(model)
        with run.gathered(model):
            average = AveragedModel(model)
    if not isinstance(run, Plain):
        average.tp_plan = {f"module.{name}": style for name, style in model.tp_plan.items()}
    run.prepare(average)
    for batch in loader:
        run.backward(mse(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
    return model, average


@pytest.mark.sampled
@layouts((3, SHARDED), (2, SPLIT))
def test_a_late_average_is_refused_and_the_cure_works(workers, options):
    call(workers, same_as_plain, lambda run: averaged(run, late=True), options)


def swap_inside_gathered(run):
    model, average = averaged(run)
    if isinstance(run, Plain):
        model.load_state_dict(average.module.state_dict())
        average.module.head.bias.data += 1
    else:
        with run.gathered(model), run.gathered(average), run.gathered(model):
            model.load_state_dict(copy.deepcopy(average).module.state_dict())
            average.module.head.bias.data += 1
    with torch.no_grad():
        x = samples(4).tensors[0].to(run.device)
        return model, average, model(x), average(x)


@pytest.mark.sampled
@layouts((3, SHARDED), (2, SPLIT))
def test_several_models_are_gathered_at_once(workers, options):
    call(workers, same_as_plain, swap_inside_gathered, options)


def resize_and_save(options, folder):
    model = causal_model("llama")
    model.resize_token_embeddings(26)
    expected = whole(model)
    with abreast.Run(timeout=30, **options) as run:
        run.prepare(model)
        for sizes in ({"new_num_tokens": 30}, {"new_num_tokens": 20}, {"pad_to_multiple_of": 8}):
            with pytest.raises(abreast.AbreastError, match=r"resize_token_embeddings.*before run\.prepare"):
                model.resize_token_embeddings(**sizes)
        assert model.resize_token_embeddings(25, 2) is model.get_input_embeddings()
        for save in (
            lambda: model.save_pretrained(folder / "refused"),
            lambda: model.model.save_pretrained(folder / "refused", state_dict=model.model.state_dict()),
            lambda: torch.save(model, io.BytesIO()),
        ):
            with pytest.raises(abreast.AbreastError, match=r"one worker's part.*run\.export"):
                save()
        assert not (folder / "refused").exists()

        model.save_pretrained(folder / "given", state_dict=whole(model))
        with run.gathered(model):
            model.save_pretrained(folder / "gathered")
            torch.save(model, file := io.BytesIO())
        run.export(model, folder / "exported")
        assert b"abreast.parallel" not in file.getvalue()
        for name in ("given", "gathered", "exported"):
            loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
            assert_close(whole(loaded), expected, 0)
            assert json.loads((folder / name / "config.json").read_text())["architectures"] == [
                "LlamaForCausalLM"
            ]


@pytest.mark.sampled
@layouts((3, SHARDED), (2, SPLIT))
def test_resizing_and_saving_parts_are_refused_and_the_cures_work(workers, options, tmp_path):
    call(workers, resize_and_save, options, tmp_path)
