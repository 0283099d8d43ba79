from . import wrappers as wrappers
from .base import Environment as Environment
from .base import MirrorMap as MirrorMap
from .create import create_environment as create_environment
from .remote.wire import RemoteOptions as RemoteOptions
from .tensor_task import RandomStreams as RandomStreams
from .tensor_task import TensorTask as TensorTask
