import re
import runpy
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from common import ROOT, cli, command
from pool import call

EXAMPLES = ROOT / "examples"


def output_of(name, *arguments):
    """An example's output, on a worker of a pool."""
    import contextlib
    import io

    torch.set_default_dtype(torch.float32)
    sys.argv[1:] = map(str, arguments)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(EXAMPLES / name, run_name="__main__")
    return output.getvalue()


def losses(output):
    return [float(number) for number in re.findall(r"loss (\d+\.\d+)", output)]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(topics.values())[:8000], encoding="utf-8")
    return tmp_path / "text.txt"


def test_gpt_learns_alike_on_1_and_3_workers_and_resumes(text, tmp_path):
    arguments = ["train_gpt.py", "--text", text, "--checkpoints", tmp_path / "checkpoints"]
    alone, together = losses(call(1, output_of, *arguments[:3])[0]), losses(call(3, output_of, *arguments)[0])
    assert together == pytest.approx(alone, abs=2e-4) and alone[-1] < alone[0] - 1
    resumed = call(2, output_of, *arguments)[0]
    assert "Resumed at update" in resumed and losses(resumed)[-1] == together[-1]


@pytest.mark.slow
def test_digits_accuracy_is_the_same_on_any_worker_count():
    outputs = {call(workers, output_of, "classify_digits.py")[0] for workers in (1, 2, 3)}
    assert len(outputs) == 1 and int(re.findall(r"\((\d+) of 499\)", outputs.pop())[-1]) > 480


@pytest.mark.slow
def test_distilgpt2_gives_the_same_loss_split_and_whole():
    arguments = ["finetune_long.py", "--steps", 2, "--length", 201]
    whole, split = (losses(call(p, output_of, *arguments, "--sequence-parallel", p)[0]) for p in (1, 2))
    assert len(whole) == 2 and split == pytest.approx(whole, abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [["train_gpt.py"], ["classify_digits.py"], ["finetune_long.py", "--sequence-parallel=2", "--length=64"]],
)
def test_verify_passes_the_examples(arguments):
    result = cli("verify", "--updates=3", EXAMPLES / arguments[0], *arguments[1:])
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_gpt_saves_when_asked_to_stop(text, tmp_path):
    arguments = command(
        "launch", "--cpu", "-n", 2, EXAMPLES / "train_gpt.py", "--text", text, "--epochs", 999
    )
    with subprocess.Popen(
        [*arguments, "--checkpoints", tmp_path], stdout=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith("update 200"))
        process.send_signal(signal.SIGTERM)
        assert "Asked to stop" in process.communicate()[0] and process.returncode == 0
