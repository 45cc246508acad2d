"""`load_weights` and `export`, against safetensors and transformers themselves."""

import json
import resource
import signal
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch
from common import assert_close, everyone, rank
from pool import call, on
from test_sharded_checkpoints import LAYOUTS, Net, assert_pieces_of, layouts, pieces
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import abreast

SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1}
LLAMA = SIZES | {"intermediate_size": 22, "num_key_value_heads": 2}
CONFIGS = {
    "llama": LLAMA | {"tie_word_embeddings": True},
    "gpt2": SIZES | {"max_position_embeddings": 8},
    "mixtral": LLAMA | {"num_local_experts": 11, "experts_implementation": "eager"},
    "qwen3_moe": LLAMA | {"num_experts": 8, "moe_intermediate_size": 5, "experts_implementation": "eager"},
}
TOKENS = torch.tensor([[3, 1, 4, 15, 9]])


def language_model(kind):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **CONFIGS[kind])).eval()


def empty(run, build, *arguments):
    with abreast.empty_parameters():
        model = build(*arguments)
    return run.prepare(model)


def write(file, tensors):
    if rank() == 0:
        safetensors.torch.save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    everyone(None)
    return file


def weights_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def assert_holds(model, expected):
    assert_pieces_of([pieces(model.state_dict())], expected, 0)


@pytest.mark.parametrize("layout", layouts("alone", "sharded", "tensor"))
@pytest.mark.parametrize("left_out", ["first.weight", "back.weight"])
def test_plain_modules_load_from_another_dtype_and_export(tmp_path, layout, left_out):
    def work():
        saved = {name: tensor.bfloat16() for name, tensor in Net(seed=1).state_dict().items()}
        expected = {name: tensor.double() for name, tensor in saved.items()}
        del saved[left_out]
        with abreast.Run(**LAYOUTS[layout][1]) as run:
            model = empty(run, Net)
            run.load_weights(model, write(tmp_path / "weights.safetensors", saved))
            assert_holds(model, expected)
            run.export(model, tmp_path / "export")
            assert_close(weights_in(tmp_path / "export"), expected, 0)
            plain, x = Net(seed=1).bfloat16().double(), torch.ones(1, 5)
            with torch.no_grad():
                assert_close(model(x.to(run.device)), plain(x))

    call(LAYOUTS[layout][0], work)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", "sharded"),
        ("mixtral", "sharded"),
        pytest.param("gpt2", "sharded", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "sharded", marks=pytest.mark.slow),
        pytest.param("llama", "tensor", marks=pytest.mark.slow),
        pytest.param("mixtral", "alone", marks=pytest.mark.slow),
    ],
)
def test_transformers_folder_loads_and_the_export_gives_the_same_logits(tmp_path, kind, layout):
    def work():
        original = language_model(kind)
        if rank() == 0:
            original.save_pretrained(tmp_path / "indexed", max_shard_size=20_000)
        everyone(None)
        with abreast.Run(**LAYOUTS[layout][1]) as run, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*the model lacks")
            model = empty(run, language_model, kind)
            run.load_weights(model, str(tmp_path / "indexed"))
            assert_holds(model, original.state_dict())
            model.generation_config.max_new_tokens = 7
            run.export(model, tmp_path / "export")
        if rank() == 0:
            again = AutoModelForCausalLM.from_pretrained(tmp_path / "export", experts_implementation="eager")
            assert_close(again(TOKENS).logits, original(TOKENS).logits, 1e-12)
            assert again.config.architectures == [type(original).__name__]
            assert again.generation_config.max_new_tokens == 7
            names = json.loads((tmp_path / "indexed/model.safetensors.index.json").read_text())["weight_map"]
            assert weights_in(tmp_path / "export").keys() == names.keys()

    call(LAYOUTS[layout][0], work)


@on(3)
def test_prefix_of_the_base_model_is_added_or_dropped(tmp_path):
    original = language_model("gpt2")
    bare = original.transformer.state_dict()
    with abreast.Run(shard_parameters=True) as run, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the model lacks")
        model = empty(run, language_model, "gpt2")
        run.load_weights(model, write(tmp_path / "bare", bare | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}))
        assert_holds(model, original.state_dict())
        base = empty(run, AutoModel.from_config, original.config)
        with pytest.warns(UserWarning, match=r"the model lacks.*: lm_head\.weight$") as caught:
            run.load_weights(base, write(tmp_path / "prefixed", original.state_dict()))
        assert len(caught) == 1
        assert_holds(base, bare)


@on(3)
def test_conversions_hold_for_a_class_that_sharding_has_replaced(tmp_path):
    original = language_model("mixtral").model
    if rank() == 0:
        original.save_pretrained(tmp_path / "theirs")
    with abreast.Run(shard_parameters=True) as run:
        model = empty(run, AutoModel.from_config, original.config)
        run.load_weights(model, tmp_path / "theirs")
        run.export(model, tmp_path / "ours")
    assert_close(weights_in(tmp_path / "ours"), weights_in(tmp_path / "theirs"), 0)


@on(3)
def test_conversions_that_split_and_transpose(tmp_path):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, Transpose, WeightConverter

    converters = [
        WeightConverter("mlp.both.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk(dim=0)]),
        WeightConverter("mlp.down_proj.weight", "mlp.down_proj.weight", [Transpose(0, 1)]),
    ]
    conversion_mapping.get_checkpoint_conversion_mapping("llama")  # which builds the table
    with mock.patch.dict(conversion_mapping._checkpoint_conversion_mapping_cache, llama=converters):  # noqa: SLF001
        original = language_model("llama")
        if rank() == 0:
            original.save_pretrained(tmp_path / "theirs")
        everyone(None)
        with abreast.Run(shard_parameters=True) as run:
            model = empty(run, language_model, "llama")
            run.load_weights(model, tmp_path / "theirs")
            assert_holds(model, original.state_dict())
            run.export(model, tmp_path / "ours")
    assert "model.layers.0.mlp.both.weight" in weights_in(tmp_path / "ours")
    assert_close(weights_in(tmp_path / "ours"), weights_in(tmp_path / "theirs"), 0)


@on(3)
def test_bad_weights_are_an_error_on_all_before_anything_changes(tmp_path):
    good = Net(seed=1).state_dict()
    whole = write(tmp_path / "whole", good)
    for name, file in [("absent", "gone"), ("lacking", "../whole")]:
        if rank() == 0:
            (tmp_path / name).mkdir()
            index = {"weight_map": dict.fromkeys(good, "../whole") | {"extra": file}}
            (tmp_path / name / "model.safetensors.index.json").write_text(json.dumps(index))
            (tmp_path / "short").write_bytes(whole.read_bytes()[:-8])
    changes = {
        r"they lack last\.bias\. ": {"last.bias": None},
        "they lack shift, and have shiftt": {"shift": None, "shiftt": torch.ones(2)},
        r"last\.bias is of shape \(3,\) in them, and of shape \(2,\) here": {"last.bias": torch.ones(3)},
        r"last\.bias is quantized": {"last.bias": torch.ones(2, dtype=torch.int8)},
        r"first\.weight and back\.weight differ": {
            "back.weight": good["back.weight"].index_fill(0, torch.tensor(6), 0)
        },
    }
    sources = {
        message: write(tmp_path / str(number), {k: v for k, v in (good | change).items() if v is not None})
        for number, (message, change) in enumerate(changes.items())
    }
    sources |= {
        "cannot read weights from .*short": tmp_path / "short",
        "cannot read weights from .*gone": tmp_path / "absent",
        "it lacks extra": tmp_path / "lacking",
        "cannot read weights from .*nowhere": tmp_path / ("nowhere" if rank() == 2 else "whole"),
        "has neither model.safetensors nor": tmp_path,
    }
    with abreast.Run(shard_parameters=True) as run:
        model = run.prepare(Net())
        for message, source in sources.items():
            with pytest.raises(abreast.AbreastError, match=message):
                run.load_weights(model, source)
            assert_holds(model, Net().state_dict())


@on(3)
@pytest.mark.parametrize(("lost", "message"), [(["w1"], "incomplete"), (["w1", "w2", "w3"], "of shape .10,")])
def test_missing_expert_is_an_error(tmp_path, lost, message):
    if rank() == 0:
        language_model("mixtral").save_pretrained(tmp_path)
    everyone(None)
    saved = weights_in(tmp_path)
    for name in lost:
        del saved[f"model.layers.1.block_sparse_moe.experts.4.{name}.weight"]
    with abreast.Run(shard_parameters=True) as run, pytest.raises(abreast.AbreastError, match=message):
        run.load_weights(empty(run, language_model, "mixtral"), write(tmp_path / "fewer", saved))


@on(3)
def test_models_without_values_are_refused(tmp_path):
    with abreast.Run(shard_parameters=True) as run:
        with abreast.empty_parameters():
            model = Net()
        with pytest.raises(abreast.AbreastError, match=r"pass it to run\.prepare"):
            run.load_weights(model, write(tmp_path / "weights", Net().state_dict()))
        with pytest.raises(abreast.AbreastError, match="no values yet"):
            run.export(run.prepare(model), tmp_path)


@on(3)
def test_hub_is_asked_by_one_worker_for_the_weights_alone(tmp_path):
    import huggingface_hub

    def download(name, file, revision=None):
        asked.append(file)
        if not (tmp_path / name / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return str(tmp_path / name / file)

    original, asked = language_model("llama"), []
    if rank() == 0:
        original.save_pretrained(tmp_path / "owner/name", max_shard_size=20_000)
    with abreast.Run(shard_parameters=True) as run, mock.patch("huggingface_hub.hf_hub_download", download):
        model = empty(run, language_model, "llama")
        run.load_weights(model, "owner/name")
        assert_holds(model, original.state_dict())
        assert bool(asked) == (rank() == 0) and all("safetensors" in file for file in asked)
        with pytest.raises(abreast.AbreastError, match="no file or folder owner/other, and the hub"):
            run.load_weights(model, "owner/other")


@on(3)
def test_failed_export_leaves_the_folder_as_it_was(tmp_path):
    def content():
        return {file.name: file.read_bytes() for file in tmp_path.iterdir()} if rank() == 0 else {}

    with abreast.Run(shard_parameters=True) as run:
        if rank() == 0:
            (tmp_path / "notes.txt").write_text("mine")
        run.export(run.prepare(language_model("gpt2")), tmp_path)
        model, before = run.prepare(language_model("llama")), content()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for room in (10, 15_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            try:
                with pytest.raises(OSError, match="cannot write an export"):
                    run.export(model, tmp_path)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert content() == before
        run.export(model, tmp_path)
        assert content().keys() == before.keys()
        assert AutoConfig.from_pretrained(tmp_path).model_type == "llama"


@pytest.mark.slow
def test_compiled_blocks_keep_their_plain_names(tmp_path):
    model = nn.Sequential(torch.compile(nn.Linear(2, 3), backend="eager"))
    with abreast.Run() as run:
        run.export(run.prepare(model), tmp_path)
        assert weights_in(tmp_path).keys() == {"0.weight", "0.bias"}
        run.load_weights(model, tmp_path)


@pytest.mark.slow
@on(3)
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_model_from_the_hub(tmp_path, name):
    with abreast.Run(shard_parameters=True) as run:
        with abreast.empty_parameters():
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
        run.load_weights(run.prepare(model), name)
        run.export(model, tmp_path)
    if rank() == 0:
        ours, theirs = (
            AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32) for source in (tmp_path, name)
        )
        assert_close(ours.state_dict(), theirs.state_dict(), 0)
        assert_close(ours(TOKENS).logits, theirs(TOKENS).logits, 1e-3)
