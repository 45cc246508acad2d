import csv
import json
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.oracles.plain import ROOT, assert_close, cli, command
from tests.support.pool import call, on

EXAMPLES = ROOT / "examples"


def output_of(name, *arguments):
    """An example's output, on a worker of a pool."""
    import contextlib
    import io

    torch.set_default_dtype(torch.float32)
    sys.argv[1:] = map(str, arguments)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


def losses(output):
    return [float(number) for number in re.findall(r"loss (\d+\.\d+)", output)]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(topics.values())[:8000], encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.mark.slow
def test_gpt_learns_alike_on_1_and_3_workers_and_resumes(text, tmp_path):
    arguments = ["train_gpt.py", "--text", text, "--checkpoints", tmp_path / "checkpoints"]
    alone, together = losses(call(1, output_of, *arguments[:3])[0]), losses(call(3, output_of, *arguments)[0])
    assert together == pytest.approx(alone, abs=2e-4) and alone[-1] < alone[0] - 1
    resumed = call(2, output_of, *arguments)[0]
    assert "Resumed at update" in resumed and losses(resumed)[-1] == together[-1]


@pytest.mark.slow
def test_pretraining_from_token_files_is_alike_on_1_and_3_workers_and_resumes(text, tmp_path):
    tokens = np.frombuffer(text.read_bytes(), np.uint8).astype(np.uint16)
    tokens[:7000].tofile(tmp_path / "train.bin")
    tokens[7000:].tofile(tmp_path / "val.bin")
    arguments = ["pretrain_gpt.py", "--data", tmp_path, "--vocabulary", 256, "--interval", 3, "--updates"]
    alone, saving = losses(call(1, output_of, *arguments, 6)[0]), ["--checkpoints", tmp_path / "checkpoints"]
    together = losses(call(3, output_of, *arguments, 6, *saving)[0])
    assert together == pytest.approx(alone, abs=2e-4) and alone[-1] < alone[0]
    shutil.rmtree(max((tmp_path / "checkpoints").glob("*6")))
    assert losses(call(1, output_of, *arguments, 6, *saving)[0]) == pytest.approx(alone[2:], abs=2e-4)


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
    [
        ["train_gpt.py"],
        ["train_gpt.py", "--dropout=0.1", "--bitwise"],
        ["pretrain_gpt.py"],
        ["classify_digits.py"],
        ["finetune_sharded.py", "--length=16"],
        ["finetune_long.py", "--sequence-parallel=2", "--length=64"],
        ["finetune_pairs.py", "--pairs", EXAMPLES / "pairs.csv"],
    ],
)
@pytest.mark.timeout(420)
def test_verify_passes_the_examples(arguments):
    result = cli("verify", "--updates=3", EXAMPLES / arguments[0], *arguments[1:], timeout=400)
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


BITWISE = ["train_gpt.py", "--dropout", 0.1, "--bitwise"]


def digest_of(output):
    return re.search(r"SHA-256 of the weights: (\w+)", output)[1]


@pytest.mark.slow
def test_gpt_with_dropout_has_the_same_bits_on_1_and_3_workers(text):
    outputs = [call(workers, output_of, *BITWISE, "--text", text, "--updates", 9)[0] for workers in (1, 3)]
    assert digest_of(outputs[0]) == digest_of(outputs[1])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_gpt_keeps_its_bits_for_500_updates_and_across_a_kill(tmp_path):
    def launch(workers, *options):
        script = [EXAMPLES / BITWISE[0], *BITWISE[1:], "--updates", 500]
        return command("launch", "--cpu", "-n", workers, *script, *options)

    saving = ["--checkpoints", tmp_path]
    with subprocess.Popen(launch(2, *saving), stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("update 200"))
        for worker in psutil.Process(process.pid).children():
            worker.kill()
    jobs = [launch(3, *saving), launch(1)]
    jobs += [launch(workers, "--transport", name) for workers in (2, 3, 4) for name in ("auto", "torch")]
    outputs = [subprocess.run(job, stdout=subprocess.PIPE, text=True, check=True).stdout for job in jobs]
    assert re.search("Resumed at update [12]00", outputs[0]) and len(set(map(digest_of, outputs))) == 1


@pytest.mark.slow
def test_pairs_train_alike_on_1_and_3_workers(tmp_path):
    from transformers import AutoModel

    arguments = [
        "finetune_pairs.py",
        "--pairs",
        EXAMPLES / "pairs.csv",
        "--chunk-size",
        5,
        "--output",
        tmp_path,
    ]
    alone, together = (losses(call(workers, output_of, *arguments)[0]) for workers in (1, 3))
    assert together == pytest.approx(alone, abs=2e-4) and alone[-1] < alone[0] / 2
    assert AutoModel.from_pretrained(tmp_path).config.hidden_size == 384


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_smollm_trains_alike_whole_and_sharded_and_is_exported(tmp_path):
    from transformers import AutoModelForCausalLM

    arguments = ["finetune_sharded.py", "--steps", 2, "--length", 16, "--output", tmp_path]
    alone, sharded = (call(workers, output_of, *arguments)[0] for workers in (1, 3))
    assert len(losses(alone)) == 2 and losses(sharded) == pytest.approx(losses(alone), abs=2e-3)
    assert sharded.partition("\n\n")[2] == alone.partition("\n\n")[2] != ""
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.num_hidden_layers == 30


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_lora_ends_at_the_same_adapter_when_it_is_resumed_on_sharded_workers(tmp_path):
    from peft import AutoPeftModelForCausalLM

    def losses_on(workers, *options):
        script = [EXAMPLES / "finetune_lora.py", "--steps", 5, "--output", tmp_path, *options]
        result = cli("launch", "--cpu", "-n", workers, *script, timeout=400)
        assert result.returncode == 0, result.stderr
        return re.findall(r"'loss': '?([\d.]+)", result.stdout)

    first = losses_on(1)
    expected = load_file(tmp_path / "adapter_model.safetensors")
    shutil.rmtree(tmp_path / "checkpoint-5")
    assert losses_on(2, "--shard") == first[4:] and float(first[4]) < float(first[0])
    assert_close(load_file(tmp_path / "adapter_model.safetensors"), expected, 1e-4)
    assert AutoPeftModelForCausalLM.from_pretrained(tmp_path).peft_config["default"].r == 8


@pytest.mark.parametrize("row", ["a,b,c", "a", ",b", "a;b"])
def test_a_bad_pair_is_named_by_its_line(tmp_path, row):
    read_pairs = runpy.run_path(EXAMPLES / "finetune_pairs.py")["read_pairs"]
    path, good = tmp_path / "pairs.csv", '\ufeffquery,answer\r\none, "two, three"\r\n\r\nfour,five,\r\n'
    path.write_bytes(good.encode())
    assert read_pairs(path, "utf-8-sig", ",") == [("one", "two, three"), ("four", "five")]
    path.write_bytes((good + row).encode())
    with pytest.raises(ValueError, match="line 5"):
        read_pairs(path, "utf-8-sig", ",")


def test_the_columns_of_pairs_are_found_by_name(tmp_path):
    read_pairs = runpy.run_path(EXAMPLES / "finetune_pairs.py")["read_pairs"]
    path = tmp_path / "pairs.csv"
    path.write_text("id;Answer;Query\n1;a;b\n2;c;d\n")
    assert read_pairs(path, "utf-8", ";") == [("b", "a"), ("d", "c")]
    with pytest.raises(ValueError, match="--delimiter"):
        read_pairs(path, "utf-8", ",")


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("title", ["", "sep=;\n", "Our pairs, of May\n\n"])
def test_pairs_are_the_same_with_any_delimiter(tmp_path, delimiter, title):
    pairs = [("one, two", "three; four"), ('a "five"', "2024-01-02")]
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        file.write(title)
        csv.writer(file, delimiter=delimiter).writerows([("query", "answer"), *pairs])
    read_pairs = runpy.run_path(EXAMPLES / "finetune_pairs.py")["read_pairs"]
    assert read_pairs(tmp_path / "pairs.csv", "utf-8-sig") == pairs


def examples_in(path):
    """On a worker, since the script's import of `abreast.hf` changes the training arguments."""
    return runpy.run_path(str(EXAMPLES / "finetune_lora.py"))["read_examples"](path).to_list()


@on(1)
def test_texts_that_look_like_dates_stay_texts(tmp_path):
    days = ["2024-01-02", "2024-01-03T04:05:06"]
    rows = [{"completion": day, "prompt": [{"role": "user", "content": day}]} for day in days]
    path = tmp_path / "data.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    assert examples_in(path) == rows
    path.write_text(json.dumps(rows, indent=2))
    assert examples_in(path) == rows
    path.write_text(json.dumps([*rows, {"prompt": rows[0]["prompt"]}]))
    with pytest.raises(ValueError, match="example 3 has no completion"):
        examples_in(path)
    path.write_text('{"text": "a"}\n\n{"text": \n')
    with pytest.raises(ValueError, match="line 3 is not JSON"):
        examples_in(path)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_post_training_ends_at_the_same_model_when_it_is_resumed_on_another_count(tmp_path):
    def weights_after(workers):
        script = [EXAMPLES / "post_train.py", "--steps", 3, "--output", tmp_path]
        result = cli("launch", "--cpu", "-n", workers, *script, timeout=700)
        assert result.returncode == 0, result.stderr
        return load_file(tmp_path / "grpo/model.safetensors")

    expected = weights_after(2)
    shutil.rmtree(tmp_path / "grpo-checkpoints")
    assert_close(weights_after(1), expected, 1e-5)
    before = load_file(tmp_path / "dpo/model.safetensors")
    assert before.keys() == expected.keys() and not all(before[name].equal(expected[name]) for name in before)
