"""The PyTorch back end, for the CPU, CUDA and MPS.

It executes Python code that `codegen` generates from the exporter's table of operators.
"""

from importlib.util import find_spec

from mgekit.errors import UnsupportedError

if find_spec("torch") is None:
    raise UnsupportedError("backend 'torch' requires PyTorch: pip install torch")
