# Each target first installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow soak sweep lint bench readers gpu-check gpu-wheels

demo: .venv/requirements.txt
	$(BIN)/accelerate launch train.py

test: .venv/requirements-dev.txt
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow and not soak" $(ARGS)

test-slow: .venv/requirements-dev.txt
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "slow and not soak" $(ARGS)

soak: export PLAINLOOP_DATA ?= $(wildcard ../shared/data)
soak: .venv/requirements-dev.txt .venv/firefox
	PLAINLOOP_KILLS=20 PLAINLOOP_SOAK=50 $(BIN)/pytest --numprocesses 2 -rP -k "killed_at_random or soak"

sweep: export PLAINLOOP_DATA ?= $(wildcard ../shared/data)
sweep: .venv/requirements-dev.txt .venv/transformers-4
	$(BIN)/pytest --numprocesses 2 tests/models/test_templates.py tests/tasks/test_episodes.py -k template
	$(BIN)/python tests/sweep.py $(ARGS)

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: export PLAINLOOP_DATA ?= $(wildcard ../shared/data)
bench: .venv/requirements-dev.txt
	$(BIN)/python -m benchmarks.compare $(ARGS)

# Other programs that read a saved model, for the slow tests. This needs micromamba.
readers: .venv/transformers-4 .venv/ollama .venv/llama.cpp

.venv/transformers-4: | .venv/requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ 'transformers==4.57.*' 'huggingface_hub==0.36.*' 'tokenizers==0.22.*'

# Each has a prefix of its own: in one, Ollama would load llama.cpp's libggml, and crash.
.venv/ollama .venv/llama.cpp: | .venv/requirements-dev.txt
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge '$(@F)=$(VERSION)=cpu*'
.venv/ollama: VERSION = 0.24.0
.venv/llama.cpp: VERSION = 9222

.venv/firefox: | .venv/requirements-dev.txt
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge firefox geckodriver

# These two install nothing into .venv. docs/benchmarks.md describes them.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

gpu-wheels: FOR ?= --python-version 3.12 $(addprefix --platform manylinux,_2_28_x86_64 _2_24_x86_64 2014_x86_64)
gpu-wheels:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir wheels --constraint constraints.txt rouge_score sqlitedict word2number
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: $(FOR) --dest wheels \
		--requirement benchmarks/gpu-wheels.txt --constraint constraints.txt
	-zip --quiet --delete wheels/bitsandbytes-*.whl '*_rocm*.so' '*_xpu*.so'  # Its builds for other GPUs than NVIDIA's.

# The copy in .venv marks a requirements file as installed.
.venv/%.txt: %.txt requirements.txt requirements-optional.txt constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement $< --constraint constraints.txt
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true  # On all cores. Not every file is meant to compile.
	cp $< $@
