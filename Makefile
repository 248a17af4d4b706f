PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV := $(BIN)/uv
READY := $(VENV)/.ready
MAZE_DATA := runs/data/pointmaze-large

LEGACY := $(VENV)-rlds
PEERS ?= $(VENV)-peers
TORCH ?= $(VENV)-torch
SITE := import sysconfig; print(sysconfig.get_path('purelib'))

.PHONY: setup demo docs reference lint format pins test test-long test-install test-torch
.PHONY: interop interop-lerobot benchmarks benchmark-peers benchmark-export

setup: $(READY)

$(UV):
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "uv>=0.9"

# Without compiled bytecode, TensorFlow's first import takes about 20 s.
$(READY): pyproject.toml requirements.txt | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps -r requirements.txt -e .
	touch $@

$(MAZE_DATA).hdf5: | $(READY)
	$(BIN)/trackway record $@ --env pointmaze-large-v0

demo: $(READY) $(MAZE_DATA).hdf5
	$(BIN)/trackway convert $(MAZE_DATA).hdf5 $(MAZE_DATA) --val-fraction 0.05
	$(BIN)/trackway train bc --config configs/bc/pointmaze.py --path runs --name demo
	$(BIN)/trackway evaluate runs/demo --episodes 100

reference: $(READY)
	$(BIN)/python -m docs.tools.api_page
	$(BIN)/python -m docs.tools.commands_page

docs: $(READY)
	$(BIN)/mkdocs build
	@echo "To read and search it: $(BIN)/python -m http.server --bind 127.0.0.1 --directory site"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not long"

test-long: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m long

test-install: $(READY)
	$(BIN)/pytest tests/install/test_install.py tests/install/test_worker_package.py

# This environment holds PyTorch alone, and sees the other's packages through a .pth file.
# pip installs it, so that pip's own index settings can choose the CPU build over the one for CUDA.
$(TORCH)/.ready: tests/pytorch/requirements.txt $(READY)
	$(BIN)/python -m venv --clear $(TORCH)
	echo "import site; site.addsitedir('$$($(BIN)/python -c "$(SITE)")')" \
		> "$$($(TORCH)/bin/python -c "$(SITE)")/base.pth"
	$(TORCH)/bin/python -m pip install --quiet --no-warn-conflicts -r $<
	touch $@

test-torch: $(TORCH)/.ready
	$(TORCH)/bin/python -m pytest tests/pytorch

# rlds runs only on Python 3.11, with the TensorFlow of its day.
$(LEGACY)/.ready: tests/interop/requirements.txt | $(UV)
	$(UV) venv --quiet --clear --no-project --python 3.11 $(LEGACY)
	$(UV) pip install --quiet --python $(LEGACY)/bin/python -r $<
	touch $@

interop: $(READY) $(LEGACY)/.ready
	RLDS_PYTHON=$(abspath $(LEGACY))/bin/python $(BIN)/pytest tests/interop/test_rlds_package.py

benchmarks: $(READY)
	$(BIN)/python -m benchmarks.conversion
	$(BIN)/python -m benchmarks.bucket_conversion
	$(BIN)/python -m benchmarks.bags
	$(BIN)/python -m benchmarks.loader
	$(BIN)/python -m benchmarks.images
	$(BIN)/python -m benchmarks.open_x
	$(BIN)/python -m benchmarks.buckets
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.viewer

# LeRobot brings PyTorch, 8 GB in all, and pins other versions of NumPy and OpenCV than ours.
$(PEERS)/%/.ready: benchmarks/peers/%.txt | $(UV)
	$(UV) venv --quiet --clear --no-project --python 3.11 $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python --compile-bytecode -r $<
	touch $@

benchmark-peers: $(READY) $(PEERS)/grain/.ready $(PEERS)/lerobot/.ready
	$(BIN)/python -m benchmarks.peers $(PEERS)

benchmark-export: $(READY) $(PEERS)/lerobot/.ready
	$(BIN)/python -m benchmarks.export --lerobot $(PEERS)/lerobot/bin/python

interop-lerobot: $(READY) $(PEERS)/lerobot/.ready
	LEROBOT_PYTHON=$(abspath $(PEERS))/lerobot/bin/python $(BIN)/pytest tests/interop/test_lerobot_package.py

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

pins: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-annotate \
		--no-emit-package labmaze --no-emit-package opencv-python \
		--custom-compile-command "make pins" --extra all --group dev --group docs --group openpi pyproject.toml -o requirements.txt
