"""The code in the README and the docs runs, and their links lead somewhere."""

import contextlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from common import ROOT, device, mlp, samples
from pool import call
from torch.utils.data import DataLoader, TensorDataset

import abreast

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks():
    for page in PAGES:
        found = re.findall(
            r"(<!-- one process -->\n)?```(python|diff)\n(.*?)```", page.read_text(), re.DOTALL
        )
        for number, (alone, kind, code) in enumerate(found):
            if kind == "diff":
                code = "\n".join(line[1:] for line in code.splitlines() if not line.startswith("-"))
            yield pytest.param(code, bool(alone), id=f"{page.stem}-{number}")


def execute(code, folder):
    model, inputs = mlp(), samples().tensors[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    names = {
        "abreast": abreast,
        "torch": torch,
        "F": torch.nn.functional,
        "DataLoader": DataLoader,
        "Path": Path,
    }
    names |= {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2),
    }
    names |= {"loader": DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), 12), "device": device()}
    with contextlib.chdir(folder):
        exec(code, names)
    return all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(("code", "alone"), list(blocks()))
def test_code_runs(code, alone, tmp_path):
    assert execute(code, tmp_path) if alone else all(call(2, execute, code, tmp_path))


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
    reference = (ROOT / "docs/reference.md").read_text()
    names = [*abreast.__all__, *vars(abreast.Run), *inspect.signature(abreast.Run).parameters]
    assert [name for name in names if name[0] != "_" and not re.search(rf"[`.]{name}\b", reference)] == []
