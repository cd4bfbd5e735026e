"""The errors that mgekit raises."""


class MgekitError(Exception):
    """Base class of the errors that mgekit raises."""


class FormatError(MgekitError):
    """The file is corrupt, or has an unexpected format."""


class UnsupportedError(MgekitError):
    """The model or the request is valid, but mgekit does not support it."""


class InputError(MgekitError):
    """The caller's arrays or arguments do not match the model."""


class GraphError(MgekitError, RuntimeError):
    """The graph is invalid."""


class RunError(MgekitError, RuntimeError):
    """Execution of a model failed."""
