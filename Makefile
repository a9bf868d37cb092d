PYTHON ?= python3
BIN := .venv/bin
ENGINE := .engines/llamacpp
PROXY := .engines/litellm
ECONML := .engines/econml
WITH_ENGINE := PATH="$(CURDIR)/$(ENGINE)/bin:$$PATH:$(CURDIR)/$(PROXY)/bin" MKL_NUM_THREADS=1

.PHONY: run test lint live engine proxy bench reports docs

run: .venv/installed  ## Run the bundled experiment.
	$(BIN)/rrlab run --out out

test: .venv/installed-dev  ## Tests that need an engine, Chromium or the reference data skip without them.
	$(WITH_ENGINE) OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev  ## Rewrite docs/api.md, and the outputs that the guides show.
	$(BIN)/python scripts/api_reference.py
	MKL_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/python -m tests.docs.guides

live: .venv/installed engine  ## Measure a small experiment on llama.cpp, and report on it.
	$(WITH_ENGINE) $(BIN)/rrlab run experiments/live.toml --out out/live

engine:
	bash scripts/llamacpp.sh $(ENGINE) 135M

proxy: $(PROXY)/bin/litellm  ## LiteLLM's, in an environment of its own, since its pins differ from rrlab's.

$(PROXY)/bin/litellm:
	$(PYTHON) -m venv $(PROXY)
	$(PROXY)/bin/pip install --quiet "litellm[proxy]==1.116.0"

$(ECONML): | .venv/installed  ## In a directory of its own, since it needs an older scikit-learn.
	grep -v scikit-learn constraints.txt | $(BIN)/pip install --quiet --no-warn-conflicts --constraint /dev/stdin --target $@ econml==0.17.1

bench: .venv/installed proxy $(ECONML)  ## The figures in docs/benchmarks.md.
	PYTHONPATH=$(ECONML) $(BIN)/python -m benchmarks.regret
	for name in decisions commands scale noise repeated_looks guarantee client halving evidence_rounds gateway simulator pools gpu_verdicts; do $(WITH_ENGINE) $(BIN)/python -m benchmarks.$$name || exit; done

reports: .venv/installed  ## The results under reports/.
	$(BIN)/rrlab run --out reports/bundled --force
	$(BIN)/rrlab run experiments/vllm-cpu.toml --out reports/vllm-cpu --force
	$(BIN)/rrlab run --memory-mb 1000 --out reports/memory --force
	$(BIN)/python -m benchmarks.pools reports
	cd reports && rm -r */decisions.csv */results.json */routers */profiles memory/paper vllm-cpu/paper
	$(BIN)/rrlab ablate experiments/ablations.toml --out reports/ablations --force

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/installed
