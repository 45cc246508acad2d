PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.DELETE_ON_ERROR:
.PHONY: demo test test-all test-strict test-sim test-versions test-device lint bench bench-all bench-link bench-sim

demo: .venv/.installed
	$(BIN)/abreast launch --cpu -n 2 examples/train_gpt.py

test: lint
	$(PYTEST) --sample -m "not slow"

test-all: lint test-strict test-sim
	$(PYTEST)

STRICT := step/test_exactness step/test_join step/test_gradients step/test_precision step/test_chunks \
	step/test_coupled layers/test_batch_norm optim/test_sharded_optimizer compression/test_compression \
	loaders/test_resume metrics/test_metrics compat/test_accelerator compat/test_names parallel/test_reshard \
	parallel/test_sequence_models parallel/test_sequence_masks parallel/test_bitwise parallel/test_fsdp \
	loss/test_formulas loaders/test_lengths loaders/test_share

test-strict: .venv/.developing
	$(PYTEST) --backend strict -m "not slow" $(STRICT:%=tests/%.py)

SIM := $(STRICT) step/test_replicas parallel/test_fsdp_errors parallel/test_fsdp_parameter_guards \
	parallel/test_fsdp_with_sequences checkpoint/test_sharded checkpoint/test_background_saves \
	checkpoint/test_save_on_failure checkpoint/test_no_shared_disk parallel/test_offload hf/test_post_training \
	checkpoint/test_saved_tensors compat/test_saving hf/test_trainer hf/test_checkpoints

# On the test device, where a race or another worker's device fails a test.
test-sim: .venv/.developing
	$(PYTEST) --backend sim -m "not slow" $(SIM:%=tests/%.py)

# The quick tests of the core and the Trainer, on the floors in pyproject.toml and on the newest releases.
# Each has an environment of its own in .versions, of about 7 GB.
VERSIONED := run/test_versions step/test_exactness loaders/test_resume launcher/test_launch \
	optim/test_sharded_optimizer parallel/test_fsdp parallel/test_fsdp_parameter_guards parallel/test_fsdp_errors \
	layers/test_batch_norm compression/test_compression checkpoint/test_saved_tensors \
	weights/test_weight_files hf/test_trainer hf/test_checkpoints hf/test_scripts loss/test_formulas \
	loss/test_compiled
TEST_TOOLS := datasets hypothesis peft psutil pytest pytest-timeout pytest-xdist trl
UV := .versions/uv/bin/uv

test-versions: test-versions-oldest test-versions-newest

test-versions-%: .versions/%.txt
	test -d .versions/$* || $(UV) venv --quiet --python $(PYTHON) .versions/$*
	$(UV) pip install --quiet --python .versions/$* --upgrade --compile-bytecode --constraint $< --editable ".[hf]" $(TEST_TOOLS)
	$(UV) pip freeze --python .versions/$* | grep -E '^(torch|numpy|safetensors|transformers|accelerate)=='
	.versions/$*/bin/pytest -n 2 --dist loadfile -m "not slow" $(VERSIONED:%=tests/%.py)

# datasets needs a newer tqdm than we do, and new releases of its pyarrow refuse NumPy 1.
.versions/oldest.txt: pyproject.toml $(UV)
	$(UV) pip compile --quiet --python $(PYTHON) --resolution lowest-direct --no-deps --no-emit-package tqdm --extra hf pyproject.toml > $@
	echo "pyarrow<21" >> $@

.versions/newest.txt: $(UV)
	touch $@

$(UV):
	$(PYTHON) -m venv .versions/uv
	.versions/uv/bin/pip install --quiet uv

# It takes the Python that has the machine's own torch, and installs nothing.
test-device:
	PYTHONPATH=src $(PYTHON) tests/on_device.py

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.developing
	$(BIN)/abreast launch -n 2 benchmarks/step.py

bench-all: .venv/.developing
	$(BIN)/abreast launch -n 2 benchmarks/step.py --workloads small wide transformer conv conv+norm many --rounds 21 --seconds 0.4
	$(BIN)/abreast launch --cpu -n 2 benchmarks/collectives.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/loader.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/sampler.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/overheads.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/losses.py
	$(BIN)/python benchmarks/losses.py --memory
	$(BIN)/abreast launch --cpu -n 2 benchmarks/sequence.py
	$(BIN)/python benchmarks/sequence.py --memory
	$(BIN)/abreast launch --cpu -n 2 benchmarks/chunks.py
	$(BIN)/python benchmarks/chunks.py --memory
	$(BIN)/abreast launch --cpu -n 2 benchmarks/balance.py texts
	$(BIN)/abreast launch --cpu -n 2 benchmarks/balance.py slow
	$(BIN)/python benchmarks/balance.py plan
	$(BIN)/abreast launch --cpu -n 2 benchmarks/sharded.py
	$(BIN)/python benchmarks/sharded.py --memory
	$(BIN)/python benchmarks/checkpoint.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/checkpoint.py
	PYTHONPATH=. $(BIN)/abreast launch --cpu -n 2 benchmarks/bucket.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/observing.py
	$(BIN)/abreast launch -n 2 benchmarks/trainer.py
	$(BIN)/abreast launch --cpu -n 2 benchmarks/post_training.py grpo lightning
	$(BIN)/python benchmarks/post_training.py memory
	$(BIN)/abreast launch --cpu -n 4 benchmarks/control.py
	$(BIN)/abreast launch --cpu -n 16 benchmarks/control.py

bench-link: .venv/.developing
	$(BIN)/python benchmarks/slow_link.py
	$(BIN)/python benchmarks/slow_link.py --compile --rates 1gbit --workloads transformer

bench-sim: .venv/.developing
	PYTHONPATH=. $(BIN)/python benchmarks/simulated.py

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
