"""The time of each operator, under the model's own names."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from mgekit._frozen import Frozen
from mgekit.dtypes import Array
from mgekit.graph import formatting
from mgekit.graph.interpreter import Step
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.runtime.backends.protocol import KernelTime
from mgekit.runtime.compiler import Compiler
from mgekit.runtime.session import Session
from mgekit.transforms.legalize import legalize_model

#: A layer name and an operator type.
type _Label = tuple[str, str]


class OperatorTime(Frozen):
    name: str
    type: str
    ms: float


def profile_operators(
    session: Session, inputs: Mapping[str, Any], runs: int
) -> tuple[OperatorTime, ...]:
    """Return the mean time of each operator over `runs` runs, after one warm-up run.

    Fused operators count as one, with the type of the most expensive and the name of the last.
    """
    import tempfile

    model, original = session.model, session._compiler
    arrays = session._input_validator.validate_inputs(inputs)
    # After a failure a trace is still open, and Windows cannot remove it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        backends = [first.create_profiling_backend(directory) for first in original.backends[:1]]
        compiler = _ProfilingCompiler(
            backends=backends, exact=original.exact, layer_names=_get_layer_names(model)
        )
        run = compiler.compile_model(model.inputs, legalize_model(model))
        run(arrays)
        compiler.seconds.clear()
        for _ in range(runs):
            run(arrays)
        for backend in backends:
            compiler.add_kernel_times(list(backend.get_kernel_times()))
    totals = compiler.seconds.items()
    return tuple(OperatorTime(*label, 1000 * seconds / runs) for label, seconds in totals)


def _get_layer_names(model: Model) -> dict[Operator, str]:
    """An operator's own name, or else the name or id of its main output."""
    ids, main_outputs = formatting.assign_var_ids(model), formatting.find_main_outputs(model)
    return {op: op.name or var.name or ids[var] for op, var in main_outputs.items()}


@dataclass
class _ProfilingCompiler(Compiler):
    #: The model's name for each operator, and for those that compilation derives from it.
    layer_names: dict[Operator, str] = field(default_factory=dict)
    seconds: dict[_Label, float] = field(default_factory=lambda: defaultdict(float))
    _labels: list[_Label] = field(default_factory=list)

    def name_values(self, mapping: Mapping[Var, Var], outputs: Sequence[Var]) -> Mapping[Var, str]:
        # A back end keeps a node's name inside the names that it generates, so an index survives.
        inherited = {
            new.owner: self.layer_names.get(old.owner) for old, new in [*mapping.items()][::-1]
        }
        names, name = {}, next(reversed(self.layer_names.values()))
        for op in reversed(sort_topologically(mapping[var] for var in outputs)):
            name = self.layer_names[op] = inherited.get(op) or name
            for var in op.inputs:  # a part of a decomposition gets the name of the whole
                inherited[var.owner] = inherited.get(var.owner) or name
            names.update(dict.fromkeys(op.outputs, f"@{len(self._labels)}@"))
            self._labels.append((name, op.type))
        return names

    def create_step(self, op: Operator) -> Step:
        untimed = super().create_step(op)
        if op not in self.layer_names or not op.inputs:  # a part of an operator that is timed
            return untimed

        def run_timed(arrays: Sequence[Array]) -> Sequence[Array]:
            start = time.perf_counter()
            results = untimed.run(arrays)
            self.seconds[self.layer_names[op], op.type] += time.perf_counter() - start
            return results

        return Step(op.inputs, op.outputs, run_timed)

    def add_kernel_times(self, kernels: Sequence[KernelTime]) -> None:
        matches = [re.search(r"@(\d+)@", kernel.node_name) for kernel in kernels]
        labels = [self._labels[int(match[1])] if match else None for match in matches]
        for index, (kernel, label) in enumerate(zip(kernels, labels)):
            name, op_type = label or (self._find_layer_name(labels, index, kernel), kernel.op_type)
            if op_type == "Elemwise" and kernel.op_type.endswith(("Conv", "Gemm", "MatMul")):
                op_type = kernel.op_type.removeprefix("Fused")
            self.seconds[name, op_type] += kernel.seconds

    def _find_layer_name(self, labels: list[_Label | None], index: int, kernel: KernelTime) -> str:
        """A kernel that the back end inserted runs next to the layer that needs it."""
        later, earlier = range(index, len(labels)), range(index, -1, -1)
        is_epilogue = kernel.op_type == "ReorderOutput"
        indices = chain(earlier, later) if is_epilogue else chain(later, earlier)
        names = (label[0] for i in indices if (label := labels[i]))
        return next(names, next(reversed(self.layer_names.values())))
