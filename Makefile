# Each target installs what it needs into a virtual environment.
PYTHON ?= python3
VENV ?= .venv
# Options for the accuracy benchmark, such as DATA="--files /usr/share/datasets/fashion-mnist".
DATA ?=
# Add torch to test that too. On Linux, pip then downloads several gigabytes of CUDA.
BACKENDS ?= tensorflow jax
KERAS_BACKEND ?= tensorflow

export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-slow test-gpu lint benchmark benchmark-accuracy benchmark-lora
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/extra-demo
	$(VENV)/bin/python examples/demo.py

# Three processes on two cores, because some tests wait for an allocation to fail.
PYTEST = $(VENV)/bin/python -m pytest -n 3 --dist worksteal

FOR_TESTS = $(addprefix $(VENV)/extra-,test $(addprefix test-,$(filter-out tensorflow,$(BACKENDS))))

test: $(FOR_TESTS)
	set -e; for name in $(BACKENDS); do KERAS_BACKEND=$$name $(PYTEST); done

test-slow: $(FOR_TESTS) $(VENV)/extra-examples $(VENV)/extra-benchmark
	set -e; for name in $(BACKENDS); do KERAS_BACKEND=$$name $(PYTEST) -m slow; done

# The comparisons with plain Keras, on this machine's GPUs.
GPU_TESTS = tests/training tests/end_to_end/test_models.py tests/test_optimizer.py tests/window/test_precision.py
ifeq ($(KERAS_BACKEND),jax)
# It uses the JAX that $(PYTHON) has, and needs Keras, humanfriendly, psutil and pytest beside it.
test-gpu:
	KERAS_BACKEND=jax KERAS_ACCUM_TEST_GPU=1 $(PYTHON) -m pytest -m "not hub" $(GPU_TESTS) \
		tests/backend/jax
else
# One GPU is divided into two.
test-gpu: $(VENV)/extra-test
	KERAS_ACCUM_TEST_GPU=1 $(VENV)/bin/python -m pytest -m "not hub" $(GPU_TESTS) \
		$(foreach name,split stream,tests/backend/tensorflow/steps/test_$(name).py)
endif

lint: $(VENV)/extra-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmark: $(VENV)/extra-benchmark $(VENV)/extra-jax
	set -e; for name in speed own_steps pairs memory first_step scaling distributed idle on_jax; do \
		$(VENV)/bin/python benchmarks/$$name.py; \
	done
	$(VENV)/bin/python benchmarks/limits.py --plot docs/limits.png

benchmark-accuracy: $(VENV)/extra-benchmark
	$(VENV)/bin/python benchmarks/accuracy.py $(DATA)

# In an environment of its own, because keras-hub needs an older Keras. It downloads distilgpt2.
benchmark-lora:
	$(MAKE) VENV=$(VENV)-hub $(VENV)-hub/extra-hub
	$(VENV)-hub/bin/python benchmarks/lora.py
	$(VENV)-hub/bin/python benchmarks/long_row.py

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/extra-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
