"""`load_weights` and `export`, against safetensors, transformers and PEFT themselves."""

import json
import resource
import signal
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import abreast
from tests.checkpoint.test_sharded import LAYOUTS, Net, assert_pieces_of, layouts, pieces
from tests.oracles.plain import Plain, assert_close, everyone, rank
from tests.support.pool import call, on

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


@pytest.mark.sampled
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
    for name, file in [("absent", "gone"), ("lacking", "linked")]:
        if rank() == 0:
            (tmp_path / name).mkdir()
            (tmp_path / name / "linked").symlink_to("../whole")
            index = {"weight_map": dict.fromkeys(good, "linked") | {"extra": file}}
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
        "worker 0 does not": tmp_path / ("nowhere" if rank() == 0 else "whole"),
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
def test_machines_whose_caches_are_at_different_commits_load_one(tmp_path):
    """Each worker is a machine with a cache of its own, and the hub is out of reach."""
    from huggingface_hub import constants

    commits, cache = ["a" * 40, "b" * 40], tmp_path / f"cache-{rank()}"
    repository = cache / "models--owner--name"
    for seed, commit in enumerate(commits, 1):
        (repository / "snapshots" / commit).mkdir(parents=True)
        weights = {key: value.clone() for key, value in Net(seed=seed).state_dict().items()}
        safetensors.torch.save_file(weights, repository / "snapshots" / commit / "model.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(own := commits[min(rank(), 1)])
    (repository / "refs/newer").write_text(commits[1])
    with (
        abreast.Run(shard_parameters=True) as run,
        mock.patch.multiple(constants, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=True),
        mock.patch("socket.gethostname", lambda: f"machine-{rank()}"),
    ):
        model = run.prepare(Net())
        with pytest.raises(abreast.AbreastError, match="the workers find different weights"):
            run.load_weights(model, repository / "snapshots" / own)
        with pytest.raises(ValueError, match="is for a name on the hub"):
            run.load_weights(model, repository / "snapshots" / commits[0], revision="newer")
        assert_holds(model, Net().state_dict())
        run.load_weights(model, "owner/name")
        assert_holds(model, Net(seed=1).state_dict())
        run.load_weights(model, "owner/name", revision="newer")
        assert_holds(model, Net(seed=2).state_dict())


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


LORA = {"r": 2, "target_modules": ["q_proj", "up_proj"]}
CAUSAL = {"task_type": "CAUSAL_LM"}
PROMPT = CAUSAL | {"num_virtual_tokens": 4}
ADAPTERS = {  # the base, and by name the class and arguments of each adapter's configuration
    "lora": ("llama", {"default": ("Lora", LORA | CAUSAL)}),
    "no task": ("llama", {"default": ("Lora", LORA)}),
    "several": (
        "llama",
        {
            "default": ("Lora", LORA | CAUSAL | {"use_dora": True, "modules_to_save": ["input_layernorm"]}),
            "other": ("Lora", CAUSAL | {"r": 5, "target_modules": ["v_proj"]}),
        },
    ),
    "no default": ("llama", {"other": ("Lora", LORA | CAUSAL)}),
    "embeddings": ("llama", {"default": ("Lora", CAUSAL | {"r": 2, "target_modules": ["embed_tokens"]})}),
    "resized": ("llama", {"default": ("Lora", LORA | CAUSAL)}),
    "head": ("llama", {"default": ("Lora", LORA | CAUSAL | {"modules_to_save": ["lm_head"]})}),
    "tokens": ("llama", {"default": ("Lora", LORA | CAUSAL | {"trainable_token_indices": [3, 9]})}),
    "all biases": ("gpt2", {"default": ("Lora", CAUSAL | {"r": 2, "bias": "all"})}),
    "own biases": ("gpt2", {"default": ("Lora", CAUSAL | {"r": 2, "bias": "lora_only"})}),
    "ia3": ("llama", {"default": ("IA3", CAUSAL)}),
    "computed": (
        "llama",
        {"default": ("VBLoRA", LORA | CAUSAL | {"vector_length": 2, "save_only_topk_weights": True})},
    ),
    "prompt": ("llama", {"default": ("PromptTuning", PROMPT)}),
    "encoder": ("llama", {"default": ("PromptEncoder", PROMPT | {"encoder_hidden_size": 7})}),
    "prefix": (
        "llama",
        {"default": ("PrefixTuning", PROMPT | {"prefix_projection": True, "encoder_hidden_size": 7})},
    ),
}


def save_base(case, folder):
    if rank() == 0:
        language_model(ADAPTERS[case][0]).save_pretrained(folder)
    everyone(None)
    return folder


def adapted(case, base_folder):
    """Every weight that PEFT has added is random, as after training."""
    import peft

    base = AutoModelForCausalLM.from_pretrained(base_folder)
    torch.manual_seed(1)
    if case == "resized":
        base.resize_token_embeddings(41, mean_resizing=False)
    own, model = set(base.parameters()), None
    for name, (kind, arguments) in ADAPTERS[case][1].items():
        config = getattr(peft, f"{kind}Config")(**arguments)
        if model is None:
            model = peft.get_peft_model(base, config, name)
        else:
            model.add_adapter(name, config)
    for parameter in model.parameters():
        if parameter.requires_grad or parameter not in own:
            nn.init.normal_(parameter, std=0.3)
    return model.eval()


def files_in(folder):
    """Each file's tensors or text. PEFT lists its sets in any order."""

    def read(file):
        if file.suffix == ".safetensors":
            tensors = safetensors.torch.load_file(file)
            return {name: (tensor.dtype, tensor.tolist()) for name, tensor in tensors.items()}
        if file.suffix != ".json":
            return file.read_text()
        settings = json.loads(file.read_text())
        return {key: sorted(value) if isinstance(value, list) else value for key, value in settings.items()}

    return {str(file.relative_to(folder)): file.is_dir() or read(file) for file in folder.rglob("*")}


def assert_exports_as_peft_saves(run, model, original, folder):
    run.export(model, folder / "ours")
    if rank() == 0:
        original.save_pretrained(folder / "theirs")
        assert files_in(folder / "ours") == files_in(folder / "theirs")


def adapter_cases():
    quick = [("several", "sharded")]
    return [
        pytest.param(case, layout, marks=[pytest.mark.slow] * ((case, layout) not in quick))
        for layout in ("sharded", "alone")
        for case in ADAPTERS
    ] + [pytest.param("several", layout, marks=pytest.mark.slow) for layout in ("optimizer", "replicated")]


@pytest.mark.parametrize(("case", "layout"), adapter_cases())
def test_adapters_are_exported_as_peft_saves_them(tmp_path, case, layout):
    def work():
        import peft

        base = save_base(case, tmp_path / "base")
        original = adapted(case, base)
        with abreast.Run(**LAYOUTS[layout][1]) as run:
            model = run.prepare(adapted(case, base))
            with torch.no_grad():
                model(TOKENS.to(run.device))  # which leaves gathered weights behind
                assert_exports_as_peft_saves(run, model, original, tmp_path)
                assert_close(model(TOKENS.to(run.device)).logits, original(TOKENS).logits, 1e-6)
        if rank() == 0 and case != "resized":  # which takes a base of the new size
            folder = tmp_path / "ours" / ("other" if case == "no default" else "")
            auto = peft.AutoPeftModel if case == "no task" else peft.AutoPeftModelForCausalLM
            opened = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
            for again in (opened, auto.from_pretrained(folder)):
                assert_close(again(TOKENS).logits, original(TOKENS).logits, 1e-5)

    call(LAYOUTS[layout][0], work)


@pytest.mark.slow
@on(3)
def test_adapter_export_assembles_no_frozen_weight_and_training_goes_on(tmp_path):
    from abreast.weights import peft_export

    def train(run, model, optimizer):
        run.backward(model(TOKENS.to(run.device)).logits.square().mean())
        optimizer.step()
        optimizer.zero_grad()

    base = save_base("lora", tmp_path / "base")
    original, model = adapted("lora", base), adapted("lora", base)
    plain_optimizer, optimizer = (torch.optim.SGD(each.parameters(), 0.5) for each in (original, model))
    with abreast.Run(shard_parameters=True) as run:
        run.prepare(model, optimizer)
        for _ in range(2):
            train(run, model, optimizer)
            train(Plain(), original, plain_optimizer)
            with mock.patch.object(peft_export, "assemble", wraps=peft_export.assemble) as assemble:
                run.export(model, tmp_path / "ours")
            assembled = [id(each.args[1]) for each in assemble.call_args_list]
            assert assembled == [id(p) for p in model.parameters() if p.requires_grad]
    if rank() == 0:
        original.save_pretrained(tmp_path / "theirs")
        ours, theirs = (tmp_path / name / "adapter_model.safetensors" for name in ("ours", "theirs"))
        assert_close(safetensors.torch.load_file(ours), safetensors.torch.load_file(theirs), 1e-6)


@pytest.mark.slow
@on(1, 2, 3)
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("compiled", ["model", "base", "blocks"])
def test_adapters_of_a_compiled_model_keep_their_plain_names(tmp_path, compiled, shard):
    base = save_base("several", tmp_path / "base")
    model = adapted("several", base)
    if compiled == "blocks":
        layers = model.get_base_model().model.layers
        for number, layer in enumerate(layers):
            layers[number] = torch.compile(layer, backend="eager")
    elif compiled == "base":
        model.base_model.model = torch.compile(model.base_model.model, backend="eager")
    with abreast.Run(shard_parameters=shard) as run:
        model = run.prepare(model)
        if compiled == "model":
            model = torch.compile(model, backend="eager")
        keys = list(model.state_dict())
        assert_exports_as_peft_saves(run, model, adapted("several", base), tmp_path)
        assert list(model.state_dict()) == keys


@pytest.mark.slow
@on(3)
def test_adapter_that_transformers_added_is_exported_as_it_saves_it(tmp_path):
    import peft

    def build():
        model = language_model("llama")
        model.add_adapter(peft.LoraConfig(**LORA, init_lora_weights=False))
        return model

    original = build()
    with abreast.Run(shard_parameters=True) as run:
        assert_exports_as_peft_saves(run, run.prepare(build()), original, tmp_path)
    assert (tmp_path / "ours/adapter_model.safetensors").exists()


@pytest.mark.slow
@on(3)
def test_failed_adapter_export_leaves_the_folder_as_it_was(tmp_path):
    base, folder = save_base("head", tmp_path / "base"), tmp_path / "ours"
    with abreast.Run(shard_parameters=True) as run:
        if rank() == 0:
            folder.mkdir()
            (folder / "README.md").write_text("My own words.")
            (folder / "other").write_text("in the way")
        run.export(run.prepare(adapted("lora", base)), folder)
        before = files_in(folder)
        assert "My own words." in before["README.md"] and "library_name: peft" in before["README.md"]
        with pytest.raises(OSError, match="cannot write an export"):
            run.export(run.prepare(adapted("several", base)), folder)
        model, limits = run.prepare(adapted("head", base)), resource.getrlimit(resource.RLIMIT_FSIZE)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        try:
            with pytest.raises(OSError, match="cannot write an export"):
                run.export(model, folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        with mock.patch("peft.get_peft_model_state_dict", side_effect=ValueError("PEFT refuses")):
            with pytest.raises(ValueError, match="PEFT refuses"):
                run.export(model, folder)
        assert files_in(folder) == before
        everyone(None)
        assert_exports_as_peft_saves(run, model, adapted("head", base), tmp_path / "afterwards")


@pytest.mark.slow
@on(3)
def test_load_weights_refuses_an_adapter_and_its_cure_works(tmp_path):
    import peft

    base, folder = save_base("lora", tmp_path / "base"), tmp_path / "adapter"
    original = adapted("lora", base)
    with abreast.Run(shard_parameters=True) as run:
        run.export(run.prepare(adapted("lora", base)), folder)
        with abreast.empty_parameters():
            model = language_model("llama")
        model = run.prepare(peft.get_peft_model(model, peft.LoraConfig(**LORA, **CAUSAL)))
        for source in (folder, folder / "adapter_model.safetensors", tmp_path):
            with pytest.raises(abreast.AbreastError, match=r"adapter holds a PEFT adapter.*load_adapter"):
                run.load_weights(model, source)
        run.load_weights(model, base)
        model.load_adapter(str(folder), "default", is_trainable=True)
        assert_holds(model, original.state_dict())
        run.export(run.prepare(language_model("llama")), folder)
        with pytest.warns(UserWarning, match="also holds a PEFT adapter, which was left out"):
            run.load_weights(model, folder)
