"""Fast kernels for the layers of hybrid language models, as graphs on any DLPack array.

The PyTorch functions are in `verglas.torch`.
"""

from verglas import _core
from verglas._core import (
    DeviceError,
    DeviceInfo,
    EngineStatus,
    Graph,
    NotSupported,
    Plan,
    Port,
    Step,
    TensorSpec,
    Value,
    devices,
    engines,
)

__version__ = _core.version()

__all__ = [
    "DeviceError",
    "DeviceInfo",
    "EngineStatus",
    "Graph",
    "NotSupported",
    "Plan",
    "Port",
    "Step",
    "TensorSpec",
    "Value",
    "devices",
    "engines",
]
