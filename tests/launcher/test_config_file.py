"""`abreast launch --config_file` reads what `accelerate config` writes."""

import pytest

from abreast.launcher import arguments
from tests.oracles.plain import cli

USUAL = """\
# é
compute_environment: LOCAL_MACHINE
debug: false
distributed_type: MULTI_CPU
downcast_bf16: 'no'
enable_cpu_affinity: false
gpu_ids: all
machine_rank: 1
main_process_ip: 10.0.0.1
main_process_port: 29411
main_training_function: main
mixed_precision: bf16
num_machines: 2
num_processes: 6
rdzv_backend: static
same_network: true
tpu_env: []
tpu_use_cluster: false
tpu_use_sudo: false
use_cpu: true
"""


def parse(tmp_path, content, *flags):
    (file := tmp_path / "config.yaml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    args = arguments.parse(["--config_file", str(file), *flags, __file__])
    return (
        args.nproc_per_node,
        args.nnodes,
        args.node_rank,
        args.master_addr,
        args.master_port,
        args.mixed_precision,
    )


@pytest.mark.parametrize(
    "content",
    [USUAL, USUAL.replace("\n", "\r\n").encode("utf-8-sig"), USUAL.encode("utf-16")],
    ids=["plain", "Windows", "UTF-16"],
)
def test_machines_processes_and_precision(tmp_path, content):
    assert parse(tmp_path, content) == ("3", "2", 1, "10.0.0.1", 29411, "bf16")


def test_flags_go_before_the_file(tmp_path):
    flags = ["-n", "1", "--machine_rank", "0", "--master-port=1", "--mixed_precision", "no"]
    assert parse(tmp_path, USUAL, *flags) == ("1", "2", 0, "10.0.0.1", 1, "no")


def test_a_bare_no_and_json(tmp_path):
    assert parse(tmp_path, "distributed_type: NO\nmixed_precision: no\n")[::5] == ("1", "no")
    assert parse(tmp_path, '{"num_processes": 2, "use_cpu": true, "fsdp_config": {}}')[0] == "2"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}",
            ["distributed_type:", "fsdp_config:", "shard_parameters"],
        ),
        ("gpu_ids: 0", ["gpu_ids:", "CUDA_VISIBLE_DEVICES"]),
        ("num_proceses: 2", ["num_proceses: it is not known"]),
        (
            "num_processes: 0\nmixed_precision: fp8\nuse_cpu: 3",
            ["1 or more", "bf16 or fp16", "true or false"],
        ),
        ("a: [", ["cannot be read"]),
        ("", ["must have lines"]),
        ("#" * 70_000, ["more than"]),
        ("num_processes: !!python/object/apply:os.getpid []", ["cannot be read"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, capsys, content, words):
    with pytest.raises(SystemExit):
        parse(tmp_path, content)
    said = capsys.readouterr().err
    assert all(word in said for word in words) and said.count("\n") == 1


def test_the_help_shows_our_flags_first(capsys):
    with pytest.raises(SystemExit):
        arguments.parse(["--help"])
    said = capsys.readouterr().out
    assert said.index("--num-workers") < said.index("--config_file") < said.index("--rdzv-backend")


@pytest.mark.slow
def test_a_job_starts_as_the_file_says(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "distributed_type: MULTI_CPU\nnum_processes: 2\nmixed_precision: bf16"
    )
    (tmp_path / "job.py").write_text(
        "import os; print(os.environ['WORLD_SIZE'], os.environ['ABREAST_PRECISION'])"
    )
    assert cli("launch", "--config_file", "config.yaml", "job.py", cwd=tmp_path).stdout.count("2 bf16") == 2
