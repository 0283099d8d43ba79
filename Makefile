PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal
DEMO_SECONDS ?= 90
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test test-slow mutate lint docs demo scorecard teaching benchmark benchmark-gpu test-mjlab benchmark-mjlab

setup: $(VENV)/.installed

# torch is pinned for development only; the package accepts any release from 2.11.
# Compiling every installed file would take two minutes, so bytecode is cached as it is imported.
$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/python -c 'import alf_lite.trainer.rl_trainer, torch._dynamo, torch.utils.tensorboard'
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

docs: setup
	$(BIN)/mkdocs build

demo: setup
	$(BIN)/python -m alf_lite.bin.train --conf confs/ppo_humanoid.gin --conf_param TrainerConfig.max_seconds=$(DEMO_SECONDS)
	$(BIN)/python -m alf_lite.bin.play --num_episodes=5 --record_file=demo_trained.mp4
	$(BIN)/python -m alf_lite.bin.play --root_dir pretrained:ppo_humanoid --num_episodes=1 --render_prediction --record_file=demo_pretrained.mp4

# The tasks' own packages would move our pins, so they come without their dependencies, in an environment of its own.
SCORECARD := .venv-scorecard/bin/python
.venv-scorecard/.installed: setup.py
	$(PYTHON) -m venv .venv-scorecard
	$(SCORECARD) -m pip install --quiet --no-compile torch==2.13.0
	$(SCORECARD) -m pip install --quiet --no-compile --editable '.[mujoco,goals]' seaborn tqdm requests pyparsing
	$(SCORECARD) -m pip install --quiet --no-compile --no-deps box2d minigrid minatar popgym vizdoom shimmy \
		dm-control dm-env dm-tree labmaze lxml wrapt attrs mazelib cython metaworld scipy imageio
	$(SCORECARD) -c 'import alf_lite.api.training, torch.utils.tensorboard'
	touch $@

scorecard: .venv-scorecard/.installed
	$(SCORECARD) -m benchmarks.scorecard $(ARGS)

teaching: .venv-scorecard/.installed
	$(SCORECARD) -m benchmarks.teaching $(ARGS)

# Rejax needs an older gymnax and a JAX of its own.
.venv-rejax/.installed:
	$(PYTHON) -m venv .venv-rejax
	.venv-rejax/bin/python -m pip install --quiet rejax==0.1.3 gymnax==0.0.9
	touch $@

benchmark: setup .venv-rejax/.installed
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[benchmark]'
	$(BIN)/python -m benchmarks.speed --compile
	$(BIN)/python -m benchmarks.solving

benchmark-gpu: setup
	$(BIN)/python -m benchmarks.gpu_report

# mjlab needs an older MuJoCo, so it gets an environment of its own. Resolving its dependencies takes pip too long.
MJLAB := .venv-mjlab/bin/python
.venv-mjlab/.installed: setup.py
	$(PYTHON) -m venv .venv-mjlab
	$(MJLAB) -m pip install --quiet --no-compile torch==2.13.0
	$(MJLAB) -m pip install --quiet --no-compile --no-deps 'mjlab~=1.6.1' rsl-rl-lib==5.4.2 tensordict torchrunx
	$(MJLAB) -m pip install --quiet --no-compile --editable . pytest hypothesis psutil 'mujoco~=3.11.0' \
		'mujoco-warp~=3.11.0' warp-lang prettytable tqdm tyro trimesh scipy viser 'mjviser<0.0.17' mediapy wandb \
		onnxscript GitPython orjson pyvers importlib_metadata
	touch $@

test-mjlab: .venv-mjlab/.installed
	$(MJLAB) -m pytest tests/environments/test_mjlab.py

benchmark-mjlab: .venv-mjlab/.installed
	$(MJLAB) -m benchmarks.speed --compile --jobs mjlab
