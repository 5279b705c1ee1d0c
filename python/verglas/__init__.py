"""Fast kernels for the layers of hybrid language models, as graphs on any DLPack array.

The PyTorch functions are in `verglas.torch`.
"""

from verglas import _core, integrations
from verglas._core import (
    Call,
    DeviceError,
    DeviceInfo,
    Engine,
    EngineStatus,
    Graph,
    Kernel,
    Launch,
    Node,
    NotSupported,
    Op,
    Operand,
    Plan,
    Port,
    Step,
    TensorSpec,
    Timing,
    Value,
    devices,
    engines,
    ops,
)

__version__ = _core.version()

__all__ = [
    "Call",
    "DeviceError",
    "DeviceInfo",
    "Engine",
    "EngineStatus",
    "Graph",
    "Kernel",
    "Launch",
    "Node",
    "NotSupported",
    "Op",
    "Operand",
    "Plan",
    "Port",
    "Step",
    "TensorSpec",
    "Timing",
    "Value",
    "devices",
    "engines",
    "integrations",
    "ops",
]
