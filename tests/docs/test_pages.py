"""The code in the README and the docs does what it says, and their links lead somewhere."""

import contextlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.utils.data import DataLoader, TensorDataset

import abreast
from tests.docs.test_guides import GUIDES
from tests.oracles.layouts import whole
from tests.oracles.plain import ROOT, assert_close, device, everyone, mlp, rank, samples, snapshot
from tests.support.pool import call

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks():
    for page in PAGES:
        if page.stem in ("recipes", *GUIDES):  # they have test files of their own
            continue
        found = re.findall(
            r"(<!-- one process -->\n)?```(python|diff)\n(.*?)```", page.read_text(), re.DOTALL
        )
        for number, (alone, kind, code) in enumerate(found):
            if kind == "diff":
                code = "\n".join(line[1:] for line in code.splitlines() if not line.startswith("-"))
            yield pytest.param(f"{page.stem}-{number}", code, bool(alone), id=f"{page.stem}-{number}")


def given(batch_size=12):
    """What the pages take for granted."""
    model, inputs = mlp(), samples().tensors[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}


def classifying(model, x, y):
    return F.cross_entropy(model(x), y)


def contrastive(model, x, _):
    return -(model(x) @ model(-x).T).log_softmax(1).diagonal().mean()


def masked_and_summed(model, x, y):
    return F.cross_entropy(model(x)[y > 0], y[y > 0]) + 0.01 * model(x).square().sum()


def centred(model, x, y):
    return F.cross_entropy(model(x) - model(x).mean(0), y)


def plain(epochs=1, *, loss=classifying, batch_size=12, clip=None, schedule=False, tolerance=1e-9):
    """A check that the model ends where the plain loop with these settings does."""

    def check(names):
        model, optimizer, scheduler, loader = given(batch_size).values()
        for _ in range(epochs):
            for x, y in loader:
                loss(model, x, y).backward()
                if clip:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
                if schedule:
                    scheduler.step()
        assert_close(whole(getattr(names["model"], "module", names["model"])), whole(model), tolerance)

    return check


def as_under_accelerate(names):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True)  # noqa: SLF001
    accelerate.state.GradientState._reset_state()  # noqa: SLF001
    accelerator = accelerate.Accelerator(cpu=device().type == "cpu", gradient_accumulation_steps=2)
    model, optimizer, scheduler, loader = accelerator.prepare(*given().values())
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    torch.set_num_threads(1)
    assert_close(snapshot(names["model"]), snapshot(model))


def saves_through_the_hook(names):
    assert_close(names["load_file"]("checkpoint-1/own.safetensors"), snapshot(mlp()), 0)


def scores_every_sample_once(names):
    model, _, _, loader = given().values()
    assert names["correct"].tolist() == torch.cat([model(x).argmax(1) == y for x, y in loader]).tolist()


def has_the_plain_accuracy(names):
    model, _, _, loader = given().values()
    x, y = loader.dataset.tensors
    assert_close(names["accuracy"].compute(), (model(x).argmax(1) == y).double().mean())


def trains_the_llama_as_one_process_would(names):
    torch.manual_seed(0)
    model = type(names["model"])(type(names["model"].config)(vocab_size=100, **names["sizes"]))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(names["rows"], 2):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(snapshot(names["model"]), snapshot(model), 1e-4)  # transformers computes in float32


def sums_along_the_whole_sequence(names):
    assert torch.cat(everyone(names["tokens"].cpu()), 1)[0, :, 0].tolist() == [1, 2, 3, 4, 5, 6, 7]


def sends_signs(names):
    model = names["run"].prepare(names["model"])
    names["run"].backward(-5 * model[0].bias.sum())
    assert model[0].bias.grad.tolist() == [-2e-3] * 8


def trains_on_all_tokens(names):
    model, optimizer, *_ = given().values()
    model(torch.cat(names["texts"])).square().mean().backward()
    optimizer.step()
    assert_close(snapshot(names["model"]), snapshot(model))


def trains_on_the_drawn_batches(names):
    model, optimizer, _, loader = given().values()
    torch.manual_seed(0)
    for _ in range(5):
        classifying(model, *loader.dataset[torch.randint(49, (12,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(snapshot(names["model"]), snapshot(model))


def makes_the_cache(names):
    assert Path("cache").is_dir()


def imports_ours(names):
    assert names["Accelerator"] is abreast.compat.Accelerator


def bert_and_its_data():
    from tests.oracles import trainers

    torch.manual_seed(0)
    rows = [row | {"input_ids": row["input_ids"][:3]} for row in trainers.rows(37, 1, lambda ids: ids[0] % 2)]
    data = [row | {"attention_mask": [1, 1, 1]} for row in rows]
    return {"model": trainers.bert()[2]["model"], "data": data}


def trains_as_the_stock_trainer(names):
    import transformers

    model, data = bert_and_its_data().values()
    args = transformers.TrainingArguments(
        "stock", per_device_train_batch_size=4, gradient_accumulation_steps=6, save_strategy="no"
    )
    transformers.Trainer(model, args, train_dataset=data).train()
    names["trainer"].run.close()
    assert_close(snapshot(type(model).from_pretrained("output")), snapshot(model))


def is_ours_and_trls(names):
    assert (
        issubclass(names["Trainer"], names["SFTTrainer"])
        and names["Trainer"].train is names["TrainerMixin"].train
    )


def asserts_for_itself(names):
    assert callable(names["train"])


CHECKS = {
    "README-0": plain(3),
    "README-1": imports_ours,
    "README-2": trains_as_the_stock_trainer,
    "accelerate-0": as_under_accelerate,
    "accelerate-1": saves_through_the_hook,
    "balance-0": trains_on_all_tokens,
    "checkpoints-0": plain(3),
    "checkpoints-1": plain(0),
    "chunks-0": plain(),
    "chunks-1": plain(loss=contrastive),
    "chunks-2": plain(loss=contrastive),
    "compression-0": plain(tolerance=2e-3),
    "compression-1": sends_signs,
    "compression-2": plain(0),
    "data-0": plain(batch_size=24, schedule=True),
    "data-1": trains_on_the_drawn_batches,
    "data-2": scores_every_sample_once,
    "data-3": has_the_plain_accuracy,
    "formats-0": plain(0),
    "large-models-0": plain(clip=1.0),
    "large-models-1": plain(0),
    "large-models-2": plain(),
    "launching-0": asserts_for_itself,
    "launching-1": makes_the_cache,
    "losses-0": plain(loss=masked_and_summed),
    "losses-1": plain(loss=centred),
    "sequences-0": trains_the_llama_as_one_process_would,
    "sequences-1": sums_along_the_whole_sequence,
    "trainer-0": trains_as_the_stock_trainer,
    "trainer-1": is_ours_and_trls,
    "training-0": plain(clip=1.0),
    "training-1": plain(),
}


def execute(name, code, folder):
    names = {"abreast": abreast, "torch": torch, "F": F, "DataLoader": DataLoader, "Path": Path}
    names |= given() | {"device": device(), "make_model": lambda: mlp(seed=1)}
    if "train_dataset" in code:
        names |= bert_and_its_data()
    torch.manual_seed(0)
    with contextlib.chdir(folder):
        if '"pretrained"' in code and rank() == 0:
            Path("pretrained").mkdir()
            save_file(mlp().state_dict(), "pretrained/model.safetensors")
        exec(code, names)
        CHECKS[name](names)
    if "run" in names:
        names["run"].close()


@pytest.mark.parametrize(("name", "code", "alone"), list(blocks()))
def test_code_does_what_it_says(name, code, alone, tmp_path):
    if alone:
        execute(name, code, tmp_path)
    elif "Trainer" in code:  # the stock one, with which it is compared, needs a process to itself
        from tests.oracles.trainers import in_one_process

        in_one_process(execute, name, code, tmp_path)
    else:
        call(2, execute, name, code, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_reference_names_everything_public():
    reference = (ROOT / "docs/reference/api.md").read_text()
    names = [*abreast.__all__, *vars(abreast.Run), *inspect.signature(abreast.Run).parameters]
    assert [name for name in names if name[0] != "_" and not re.search(rf"[`.]{name}\b", reference)] == []
