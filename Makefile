PYTHON ?= python3
BIN := .venv/bin
# nbs/runs/ holds run directories, with executed copies of the notebooks. A test checks that no source is skipped.
SOURCES := --skip_folder_re '^[_.]|^runs$$'
# Many test processes import the same modules, so their bytecode is always cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo lab paper export graphs lint test test-notebooks test-package test-browser

setup: .venv/installed

# torchattacks and pyautoattack are only references for tests and `red bench`, and their pins conflict with ours.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	$(BIN)/python -m pip install --quiet --no-deps torchattacks==3.5.1 pyautoattack==0.2.0
	touch $@

demo: setup
	$(BIN)/red reproduce --profile demo

lab: setup
	$(BIN)/jupyter lab nbs/index.ipynb --ServerApp.root_dir=.

# Git tracks these outputs and may have changed them, so the hashes of the last build are discarded.
paper: setup
	rm -f paper/.red-files paper/results/.red-files figures/.red-files
	$(BIN)/red paper paper/results --figures figures

export: setup
	$(BIN)/ruff format --quiet .
	$(BIN)/nbdev_export $(SOURCES)

# The ONNX graphs of the bundled models, without their weights.
graphs: setup
	rm -f red/weights/*.onnx
	$(BIN)/python -W ignore -c "from red.predict.inference import export_bundled_graphs; export_bundled_graphs()"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy red

# The tests' models are too small to keep two threads busy, so processes share the cores instead.
test: setup
	OMP_NUM_THREADS=1 $(MAKE) -j 2 lint test-notebooks
	OMP_NUM_THREADS=1 $(MAKE) test-package

# Stage notebooks start from an empty nbs/runs/demo, and from a cache that knows of no other run.
test-notebooks: setup
	rm -rf nbs/runs/demo nbs/runs/.cache
	RED_CACHE=$(CURDIR)/nbs/runs/.cache $(BIN)/python tests/run_notebooks.py

# This also checks that the export is current.
test-package: setup
	$(BIN)/pytest -m "not browser" -n 2 --dist worksteal

test-browser: setup
	$(BIN)/pytest -m browser
