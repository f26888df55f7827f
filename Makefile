# Every target sets up its own environment in .venv. None of this touches a ComfyUI install.
PYTHON ?= python3
TORCH ?= torch==2.13.0
JOBS ?= 2
BIN := .venv/bin
READY := .venv/.ready
# Sorted by their number of tests, the slowest files would come last and leave a core idle.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder --durations=15
export PYTHONSAFEPATH := 1

.PHONY: demo demo-video test test-slow test-card test-all lint bench

demo: $(READY)
	$(BIN)/framekiln demo --out out/demo

demo-video: $(READY)
	$(BIN)/framekiln demo --video --out out/demo-video

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY) test-card
	$(PYTEST) -m slow

# The tests that need CUDA, on a stand-in card. Collecting every file would take as long as several of them.
test-card: $(READY)
	$(PYTEST) --stand-in-card $$(grep -rlE --include='test_*.py' 'mark\.gpu|[( ]card[,)]' tests)

test-all: $(READY) test-card
	$(PYTEST)

# mypy needs the package's folder to bear the package's name, so it is shown a link.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/check_imports.py
	links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/framekiln" && cd "$$links" && \
		"$(CURDIR)/$(BIN)/mypy" --config-file framekiln/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		$(addprefix framekiln/,__init__.py __main__.py core kernels nodes benchmarks scripts)

bench: $(READY)
	for script in $$(grep -l '^if __name__' benchmarks/*.py); do PYTHONPATH=benchmarks $(BIN)/python $$script || exit; done

$(READY): pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
