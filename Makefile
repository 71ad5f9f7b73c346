PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: lab test test-all lint sample screenshots

lab: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab notebooks/rmsnorm.ipynb $(if $(filter 0,$(shell id -u)),--allow-root)

test: lint
	$(BIN)/pytest --nbval

# Adds the slow suites: more seeds, mutants, the soak, and the oldest Triton.
test-all: test .venv/triton-3.6
	$(BIN)/pytest -m slow
	PYTHONPATH=.venv/triton-3.6 $(BIN)/pytest tests/test_fake_gpu.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sample: $(INSTALLED)
	$(BIN)/python tools/capture_activations.py

screenshots: $(INSTALLED)
	mkdir -p build/screenshots
	SCREENSHOTS=build/screenshots $(BIN)/pytest -m "" tests/test_browser.py
	cp build/screenshots/lab.png docs/lab.png

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	command -v chromium || command -v google-chrome || $(BIN)/playwright install chromium || \
		echo "The browser tests need Chromium; install it with your package manager."
	touch $@

.venv/triton-3.6: $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $@ "triton==3.6.*"
