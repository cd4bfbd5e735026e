"""The lazy evaluation core of the compatibility layer.

MegEngine executes each call immediately. Here a call only adds operators to mgekit's immutable
graph, where inference gives each result its dtype and shape. The graph is consumed in one of two
modes, which `lazy_tensor.state` selects for each thread:

- Eager mode (`state.recording` is None). Reading a value materializes all pending tensors with
  one compiled graph, and replaces the variable of each with a leaf that stores its value.
- Recording mode. No variable is replaced, so the graph reaches back to the declared inputs and
  can be extracted as a `Model`.

The modules are listed from the lowest. None imports `Tensor`, which subclasses `LazyTensor` with
MegEngine's API, or any other part of the compatibility layer.

- `dtype_rules`: dtype conversion, and MegEngine's type promotion.
- `structure`: keys and templates of graphs, which the caches share.
- `memory`: frees the values of dead leaves without waiting for the cyclic collector.
- `eager`: evaluates variables, with a cache of compiled graphs. Only it selects a back end.
- `lazy_tensor`: the mutable handle to a variable, the thread's state, and materialization.
- `tape`: differentiates the graph that the tensors have built.
- `active_recordings`: finds the recording that a variable belongs to, from any thread.
- `source_analysis` and `memoization`: locate and classify the user's statement that reads a tensor.
- `symbolic_numbers`: Python numbers that report each use of a dimension or value while recording.
- `shadow_graph`: the recorded graph on symbolic input shapes, which shows what depends on them.
- `operands` and `tensor_indexing`: convert Python arguments and indices to variables.
- `host_reads`: the members of a tensor that return its shape or its value to Python.
- `replay`: caches the operators that a function builds, so that a repeated call skips inference.
- `recording`: recording mode, with the checks on reads from Python, and the names of tensors.
"""
