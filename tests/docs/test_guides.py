"""Each guide opens with a script that runs, and that does what the page says after each section's changes."""

import contextlib
import io
import re

import pytest
import torch

from tests.oracles.plain import ROOT, cli
from tests.support.pool import call

# Each with the number of forms that its script takes.
GUIDES = {
    "first-loop": 2,
    "from-ddp": 3,
    "fine-tuning": 5,
    "using-the-trainer": 1,
    "post-training": 1,
    "lightning": 1,
    "pre-training": 1,
    "cluster": 1,
    "finding-a-fault": 2,
}
slow = pytest.mark.slow


def scripts(guide):
    """The opening script, and then as it stands after each section that changes it."""
    opening, *sections = (ROOT / f"docs/{guide}.md").read_text().split("\n## ")
    script = re.search(r"```python\n(.*?)```", opening, re.DOTALL)[1]
    yield script
    for section in sections:
        changes = re.findall(r"```diff\n(.*?)```", section, re.DOTALL)
        for change in changes:
            before, after = (
                "".join(line[1:] for line in change.splitlines(True) if line[0] in marks)
                for marks in (" -", " +")
            )
            assert script.count(before) == 1, before
            script = script.replace(before, after)
        if changes:
            yield script


def printed(script, folder):
    """The numbers with a decimal point that it prints."""
    torch.set_default_dtype(torch.float32)
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, {})
    return [float(number) for number in re.findall(r"-?\d+\.\d+", output.getvalue())]


@pytest.mark.parametrize("guide", GUIDES)
def test_each_change_fits_the_script(guide):
    assert len([compile(script, "train.py", "exec") for script in scripts(guide)]) == GUIDES[guide]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("guide", "form"),
    [
        ("first-loop", 0),
        ("first-loop", 1),
        ("from-ddp", 1),
        ("from-ddp", 2),
        ("cluster", 0),
        ("finding-a-fault", 1),
        pytest.param("pre-training", 0, marks=slow),
        pytest.param("lightning", 0, marks=slow),
    ],
)
def test_three_workers_print_what_one_does(guide, form, tmp_path):
    script = list(scripts(guide))[form]
    expected = call(1, printed, script, tmp_path / "one")[0]
    assert expected and call(3, printed, script, tmp_path / "three")[0] == pytest.approx(expected, abs=2e-3)


@slow
def test_pre_training_continues_on_other_workers(tmp_path):
    (script,) = scripts("pre-training")
    stopping = script.replace("wait=False)\n", "wait=False)\n            break\n")
    first = call(2, printed, stopping, tmp_path)[0]
    expected = call(1, printed, script, tmp_path / "one")[0]
    assert len(first) == 1 and first + call(3, printed, script, tmp_path)[0] == pytest.approx(
        expected, abs=2e-3
    )


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("guide", "expected"),
    [("from-ddp", "last loss"), ("using-the-trainer", "train_loss"), ("post-training", "reward")],
)
def test_under_the_launcher(guide, expected, tmp_path):
    (tmp_path / "train.py").write_text(next(scripts(guide)))
    result = cli("launch", "-n", 2, "--cpu", "train.py", cwd=tmp_path, timeout=800)
    assert result.returncode == 0 and expected in result.stdout, result.stderr


@slow
def test_verify_finds_the_fault_and_accepts_the_cure(tmp_path):
    for script, code in zip(scripts("finding-a-fault"), (1, 0), strict=True):
        (tmp_path / "train.py").write_text(script)
        result = cli("verify", "-n", 2, "train.py", cwd=tmp_path)
        assert result.returncode == code and ("a hook" if code else "SAME") in result.stdout, result.stdout


@slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(torch.accelerator.is_available(), reason="the first script stays on the CPU")
def test_fine_tuning_prints_the_losses_that_it_promises(tmp_path):
    from transformers import AutoModelForCausalLM

    plain, shared, dropping, saving, sharded = scripts("fine-tuning")
    expected = call(1, printed, plain, tmp_path)[0]
    assert len(expected) == 6 and call(3, printed, shared, tmp_path)[0] == pytest.approx(expected, abs=3e-4)
    expected = call(1, printed, dropping, tmp_path)[0]
    first = call(2, printed, saving.replace("loader.epoch, 2", "loader.epoch, 1"), tmp_path)[0]
    assert first + call(3, printed, sharded, tmp_path)[0] == pytest.approx(expected, abs=3e-4)
    assert call(2, printed, sharded, tmp_path / "anew")[0] == pytest.approx(expected, abs=3e-4)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").config.n_layer == 6
