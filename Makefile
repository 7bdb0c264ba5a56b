PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-all quick lint

# Three minutes of RND on Montezuma's Revenge, then a video. Running it again trains the same run further.
demo: $(VENV)/requirements.installed
	$(BIN)/python train_rnd.py --config laptop --max-minutes 3 --run-dir runs/demo
	$(BIN)/python enjoy.py runs/demo --record runs/demo/demo.mp4 --max-seconds 30

test: $(VENV)/requirements-dev.installed
	$(BIN)/python -m pytest -n 2

# With the optional extras installed, so that no test is skipped for lack of one.
test-all: $(VENV)/requirements-extras.installed
	$(BIN)/python -m pytest -n 2

# The tests that take under a second each.
quick: $(VENV)/requirements-dev.installed
	$(BIN)/python -m pytest -n 2 -m "not slow"

lint: $(VENV)/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# OpenCV's usual wheel needs libGL, which servers often lack. There, the headless wheel does all but open a window.
$(VENV)/%.installed: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	@$(BIN)/python -c 'import cv2' 2>/dev/null || { \
		echo "OpenCV cannot load its window libraries here, so its headless build takes its place."; \
		$(BIN)/python -m pip uninstall -y opencv-python opencv-python-headless && \
		$(BIN)/python -m pip install "$$(sed -n 's/^opencv-python==/opencv-python-headless==/p' requirements.txt)"; }
	touch $@
