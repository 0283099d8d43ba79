PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal
DEMO_SECONDS ?= 90
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test test-slow mutate lint demo benchmark benchmark-gpu

setup: $(VENV)/.installed

# torch is pinned for development only; the package accepts any release from 2.11.
# Compiling every installed file would take two minutes, so bytecode is cached as it is imported.
$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/python -c 'import alf_lite.trainers.rl_trainer, torch._dynamo, torch.utils.tensorboard'
	touch $@

test: setup
	$(PYTEST) -m 'not slow'

test-slow: setup
	$(PYTEST) -m slow

mutate: setup
	$(BIN)/python -m tests.mutation

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	$(BIN)/python -m alf_lite.bin.train --conf confs/ppo_humanoid.gin --conf_param TrainerConfig.max_seconds=$(DEMO_SECONDS)
	$(BIN)/python -m alf_lite.bin.play --num_episodes=5 --record_file=demo_trained.mp4
	$(BIN)/python -m alf_lite.bin.play --root_dir pretrained/ppo_humanoid --num_episodes=1 --render_prediction --record_file=demo_pretrained.mp4

benchmark: setup
	$(BIN)/python -m benchmarks.speed --compile

benchmark-gpu: setup
	$(BIN)/python -m pytest -k cuda
	$(BIN)/python -m benchmarks.speed --compile --device cuda
