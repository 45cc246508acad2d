import re

import pytest

from abreast.cli.doctor import _advice
from tests.oracles.plain import ROOT, cli

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("weight", r"at update 1, in 0\.weight.*\n.*weight= .* does not fit"),
        pytest.param("drift", r"at update 3, in 2\.bias.*\n.*replicas that drifted", marks=slow),
        pytest.param("dropout", r"Dropout: left on(.*\n)+Likely cause: dropout.*chunk_size", marks=slow),
        pytest.param("unseeded", "an unseeded model", marks=slow),
        pytest.param("per worker", "cause: code inside run.per_worker", marks=slow),
        pytest.param("in numpy", "No cause was seen. The data agrees", marks=slow),
        pytest.param("hook", "cause: a hook", marks=slow),
        pytest.param("coupled", r"planted\.py:\d+ applies a statistic", marks=slow),
        pytest.param("augmentation", "data that differs", marks=slow),
        pytest.param("noise", "random draws inside the loop", marks=slow),
        pytest.param("batch size", "a global batch that depends", marks=slow),
        pytest.param("rate", "a learning rate or schedule", marks=slow),
    ],
)
@pytest.mark.slow
def test_verify_names_a_planted_fault(tmp_path, fault, expected):
    result = cli("verify", "-n", 2, ROOT / "tests/scripts/planted.py", fault, tmp_path)
    assert result.returncode and re.search(expected, result.stdout + result.stderr), result.stdout


@pytest.mark.slow
def test_verify_passes_a_sound_script_and_leaves_its_checkpoints_alone(tmp_path):
    result = cli("verify", "-n", 2, "--no-dropout", ROOT / "tests/scripts/planted.py", "dropout", tmp_path)
    assert result.returncode == 0 and "SAME: the first 5 updates" in result.stdout, result.stdout
    assert "Dropout: switched off" in result.stdout and not list(tmp_path.iterdir())


@slow
@pytest.mark.parametrize(
    ("fault", "option", "expected"),
    [
        ("dropout", "chunks", r"Dropout: left on(.*\n)+SAME.*up to rounding"),
        ("dropout", "bitwise", "SAME.*bit for bit"),
        ("own generator", "chunks", "DIFFERENT.*\n.*a generator of the script's own"),
        ("last bits", "chunks", "SAME"),
        ("dropout", "sharded", "SAME"),
        ("clamp", "sharded", r"has changed a sharded parameter(.*\n)+FAILED"),
        ("none", "split", "SAME"),
        ("mixed features", "split", r"DIFFERENT(.*\n)+.*mixes features"),
        ("last bits", "bitwise", "DIFFERENT.*not bit for bit"),
    ],
)
def test_verify_on_chunks(tmp_path, fault, option, expected):
    result = cli(
        "verify",
        "-n",
        2 if option == "split" else 3,
        ROOT / "tests/scripts/planted.py",
        fault,
        tmp_path,
        option,
    )
    assert result.returncode == ("SAME" not in expected) and re.search(expected, result.stdout), result.stdout


@slow
def test_doctor():
    result = cli("doctor", "--cpu", "--parameters", "1e7", "--step-ms", 100)
    assert result.returncode == 0, result.stderr
    for expected in (
        "worker 1: ",
        "backend: gloo",
        "transport: shared memory",
        r"latency: \d",
        r"bandwidth: \d",
        "Compression would",
    ):
        assert re.search(expected, result.stdout), result.stdout


def test_doctor_weighs_the_link_against_the_step():
    reduction_ms = {"none": 100, "fp16": 90, "int8": 20}
    *rows, verdict = _advice(reduction_ms, step_ms=100)
    assert rows[2].endswith("speed 1.67x") and "would pay: int8." in verdict
    assert "would not pay" in _advice(reduction_ms, step_ms=1000)[-1]
