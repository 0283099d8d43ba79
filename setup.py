from pathlib import Path

from setuptools import find_packages, setup

EXTRAS = {
    "bullet": ["pybullet>=3.2.7"],
    "mujoco": ["mujoco>=3.2"],
    "atari": ["ale-py>=0.12"],
    "retro": ["stable-retro>=1.0"],
    "goals": ["panda-gym>=3.0.7"],
    # gymnasium-robotics 1.4 fails on later MuJoCo releases.
    "fetch": ["gymnasium-robotics>=1.4", "mujoco<3.12"],
    "dm-control": ["shimmy>=2", "dm_control"],
    "minari": ["minari[hdf5]>=0.5"],
    "multiagent": ["pettingzoo>=1.25", "mpe2>=1.2"],
    "onnx": ["onnx", "onnxscript", "onnxruntime"],
    "ray": ["ray~=2.61.0"],
    "tune": ["ray[tune]~=2.61.0", "optuna"],
    "wandb": ["wandb>=0.19.10"],
    "mlflow": ["mlflow-skinny>=3", "sqlalchemy", "alembic"],  # The last two are for a local database.
    "remote": ["grpcio>=1.60"],
    "digits": ["scikit-learn"],
    "bullet-reference": ["pybullet_envs_gymnasium>=0.6"],
}
TOOLS = [
    "pytest",
    "pytest-xdist",
    "hypothesis",
    "ruff~=0.17.8",
    "mypy~=2.5.0",
    "import-linter",
    "stable-baselines3",
    "sb3-contrib",
    "opencv-python-headless",  # For its Atari wrappers.
    "psutil",
    "ipython",  # The tests run a notebook's cells.
    "playwright",  # It drives the machine's own Chromium.
    "wheel",
    "mkdocs~=1.6.1",
    "mkdocstrings[python]",
]
EXTRAS["dev"] = TOOLS + [package for name in EXTRAS if name not in ("fetch", "dm-control") for package in EXTRAS[name]]
# Other people's tasks, which no test needs.
EXTRAS["box2d"] = ["gymnasium[box2d]"]
EXTRAS["minigrid"] = ["minigrid>=3"]
EXTRAS["minatar"] = ["minatar>=1.0.15"]
EXTRAS["popgym"] = ["popgym>=1.0.7"]
EXTRAS["vizdoom"] = ["vizdoom>=1.3"]
EXTRAS["benchmark"] = ["sbx-rl>=0.28"]

setup(
    name="alf_lite",
    version="0.1.0",
    description="Reinforcement learning in PyTorch: subclass one Algorithm, and the rest is given.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    # alf_lite/confs is a link to confs/, and alf_lite/pretrained to pretrained/.
    packages=[*find_packages(include=["alf_lite*"]), "alf_lite.confs", "alf_lite.pretrained"],
    package_dir={"alf_lite.confs": "confs", "alf_lite.pretrained": "pretrained"},
    package_data={
        "alf_lite": ["py.typed", "**/*.pyi", "analysis/report.css", "compile/cpp/prelude.h"],
        "alf_lite.confs": ["**/*.gin"],
        "alf_lite.pretrained": ["**/*"],
    },
    install_requires=[
        "torch>=2.11",
        "gymnasium>=1.4",
        "numpy>=2.2",
        # Only there does pybullet have a wheel. Elsewhere it needs a compiler, so it is left to the extra.
        "pybullet>=3.2.7; sys_platform == 'linux' and platform_machine == 'x86_64' and python_version < '3.12'",
        "gin-config==0.5.*",
        "cloudpickle",
        "platformdirs",
        "docstring-parser>=0.16",
        "lazy-loader>=0.4",
        "safetensors>=0.4",
        "tensorboard",
        "imageio",
        "imageio-ffmpeg",
        "optree>=0.13",
        "rich",
        "pillow>=10.1",
        "matplotlib",
        "pygame-ce>=2.5.2",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["alf-lite = alf_lite.bin.command:main"]},
)
