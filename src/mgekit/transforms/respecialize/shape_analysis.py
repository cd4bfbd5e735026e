"""The state of one symbolic shape analysis of a model.

Each variable dimension is a symbol that the shape rules of the operators propagate, while the
analysis records the equalities that they require. The symbolic graph is discarded. The results are
the input edits, the constraints on hard-coded dimensions, and the ambiguities.
"""

import contextlib
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from mgekit.errors import MgekitError
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator
from mgekit.graph.shapes import Dim, Shape, Symbol, record_constraints
from mgekit.operators.core import tensors
from mgekit.operators.core.shape import shape_of
from mgekit.transforms.respecialize.symbolic_dims import (
    DimChange,
    Extent,
    InputEdit,
    Replacement,
    TensorAxis,
    create_symbolic_extent,
)

#: Maps a hard-coded dimension to the axis that it must equal, or to None if it must stay fixed.
type DimBindings = dict[TensorAxis, TensorAxis | None]
#: The example value of a data-dependent dimension.
DATA_DEPENDENT = -1
#: The pseudo-policy that selects the most likely policy of an ambiguity, with a warning.
HEURISTIC = "heuristic"
#: A target dimension of 1 is never intended for these: it is a variable one whose example was 1.
_NEVER_ONE = {"Linspace", "Resize", "WarpPerspective"}


@dataclass(frozen=True)
class Ambiguity:
    """A hard-coded value for which several shape policies are possible."""

    var: Var
    description: str
    #: The name and the description of each candidate policy.
    policies: Mapping[str, str]
    #: `HEURISTIC` selects the first feasible one. If there is none, it cannot decide either.
    likely_policies: Sequence[str]
    extents: Sequence[Extent]
    #: Ambiguities with the same key share one decision.
    key: Hashable
    #: Those of one group may be feasible only under the same policy, as for queries and keys.
    group: Hashable = None
    #: Whether the evidence for the likely policy is conclusive, so that it is selected by default.
    is_silent: bool = False
    #: Whether the policies differ in the shapes they produce, so that a conflict can exclude one.
    affects_shapes: bool = True
    #: The policies that are not proved by being the only ones without a shape conflict.
    unprovable_policies: Sequence[str] = ()


@dataclass
class ShapeAnalysis:
    changes: Mapping[TensorAxis, DimChange]
    bindings: DimBindings
    #: Policies by the key of their ambiguity or, if the user selected them, by tensor or "*".
    selected_policies: Mapping[Hashable, str]
    #: Whether an unbound hard-coded dimension becomes a symbol, so that its constraints are found.
    is_exploring: bool
    #: The operands of assertions. Resizing an expected value would change the assertion.
    asserted: Set[Var]

    edits: dict[Operator, list[InputEdit]] = field(default_factory=dict)
    ambiguities: list[tuple[Ambiguity, str]] = field(default_factory=list)
    replacements: dict[Operator, Replacement] = field(default_factory=dict)
    #: The candidate bindings of hard-coded dimensions, collected while `is_exploring`.
    constraints: list[tuple[TensorAxis, TensorAxis | None]] = field(default_factory=list)
    is_unresolved: bool = False
    #: The operators that require two extents to be equal which depend on different input changes.
    conflicts: list[Operator] = field(default_factory=list)
    #: The extents of each tensor analyzed so far.
    extents: dict[Var, tuple[Extent, ...]] = field(default_factory=dict)
    #: The first axis at which each variable extent occurred.
    first_axes: dict[Extent, TensorAxis] = field(default_factory=dict)
    #: For each extent that a Concat produced, the extents of its inputs along that axis.
    concat_segments: dict[Extent, list[Extent]] = field(default_factory=dict)
    #: The tensors that depend on no input, and the subset that depends on no variable extent.
    input_independent: set[Var] = field(default_factory=set)
    constants: set[Var] = field(default_factory=set)
    #: The constants that an edit resizes to a variable extent.
    resized: set[Var] = field(default_factory=set)
    #: The WarpPerspective operators that implement a resize, and whose matrix an edit recomputes.
    aligned_warps: set[Operator] = field(default_factory=set)
    _symbols: dict[Extent, Symbol] = field(default_factory=dict)
    _placeholders: dict[Extent, Var] = field(default_factory=dict)
    _extents_by_symbol: dict[Dim, Extent] = field(default_factory=dict)

    def select_policy(self, ambiguity: Ambiguity) -> str:
        """Record `ambiguity` and return its policy: the user's, the solver's or the likeliest."""
        preferred = (
            self.get_user_policy(ambiguity),
            self.selected_policies.get(ambiguity.key),
            *ambiguity.likely_policies,
        )
        policy = next(x for x in (*preferred, *ambiguity.policies) if x and x in ambiguity.policies)
        self.ambiguities.append((ambiguity, policy))
        return policy

    def report_stale(
        self, var: Var, description: str, extents: Sequence[Extent], is_likely_valid: bool = True
    ) -> None:
        """Record an ambiguity that no edit implements, so that the user can only accept it."""
        policies, likely = {"keep": "it stays unchanged"}, ["keep"] if is_likely_valid else []
        self.select_policy(
            Ambiguity(var, description, policies, likely, extents, (var,), affects_shapes=False)
        )

    def get_user_policy(self, ambiguity: Ambiguity) -> str | None:
        """The applicable policy that the user selected for this tensor or for "*", if any."""
        for name in self._list_user_policies(ambiguity):
            if name in ambiguity.policies:
                return name
            if name == HEURISTIC:
                break
        return None

    def allows_heuristic(self, ambiguity: Ambiguity) -> bool:
        return HEURISTIC in self._list_user_policies(ambiguity)

    def _list_user_policies(self, ambiguity: Ambiguity) -> list[str]:
        """Those for the tensor and then those for "*", each with `HEURISTIC` as the fallback."""
        lists = (self.selected_policies.get(key, "").split(",") for key in (ambiguity.var, "*"))
        return [name for names in lists for name in sorted(names, key=HEURISTIC.__eq__)]

    def resolve_extent(self, axis: TensorAxis) -> Extent | None:
        """The extent that a hard-coded dimension is bound to, or None if it is unconstrained."""
        if axis in self.bindings:
            other = self.bindings[axis]
            extent = self.extents[other.var][other.position] if other else Extent(axis.example)
            return extent.scale_to(axis.example)
        self.is_unresolved |= self.is_exploring
        return create_symbolic_extent(axis, frozenset()) if self.is_exploring else None

    def add_edit(self, op: Operator, inputs: list[Var], edit: InputEdit) -> None:
        """Record `edit` for the plan, and apply it to `inputs` in the symbolic graph."""
        self.edits.setdefault(op, []).append(edit)
        edit(inputs, self._build_placeholder)

    def _build_placeholder(self, extent: Extent) -> int | Var:
        if not extent.factors:
            return extent.example
        if extent not in self._placeholders:
            self._placeholders[extent] = shape_of(
                tensors.input("size", "int32", [self.get_symbol(extent)]), 0
            )
        return self._placeholders[extent]

    def get_symbol(self, extent: Extent) -> Dim:
        if not extent.factors:
            return Symbol() if extent.example == DATA_DEPENDENT else extent.example
        if extent not in self._symbols:
            self._symbols[extent] = Symbol()
            self._extents_by_symbol[self._symbols[extent]] = extent
        return self._symbols[extent]

    def get_extent(self, dim: Dim) -> Extent | None:
        """The extent that an integer, a symbol or a product of symbols represents."""
        if not isinstance(dim, Symbol):
            return Extent(dim)
        if dim in self._extents_by_symbol:
            return self._extents_by_symbol[dim]
        product = Extent(dim.coefficient)
        for factor in dim.split():
            if (extent := self._extents_by_symbol.get(factor)) is None:
                return None
            product = Extent(product.example * extent.example, product.factors + extent.factors)
        return Extent(1, product.factors).scale_to(product.example)  # a product has no memory order

    def infer_with_constraints(
        self, op: Operator, inputs: Sequence[Var]
    ) -> tuple[Sequence[Var] | None, list[tuple[Dim, Dim]]]:
        """Infer `op` on `inputs`. Return its outputs and the pairs of dims that must be equal."""
        pairs = []

        def get_priority(dim: Dim) -> tuple[int, bool, bool]:
            extent = self.get_extent(dim) or Extent(DATA_DEPENDENT)
            return extent.example, bool(extent.input_changes), not extent.is_unresolved

        def is_unresolved_one(dim: Dim) -> bool:
            extent = self.get_extent(dim)
            if extent is None or extent.example != 1:
                return False
            producer_types = {
                factor.source.var.owner.type
                for factor in extent.factors
                if not factor.input_changes
            }
            return not producer_types <= _NEVER_ONE

        def unify_dims(a: Dim, b: Dim, broadcasts: bool) -> Dim:
            # A hard-coded 1 broadcasts against any dimension, so it yields no constraint.
            if not (broadcasts and (is_unresolved_one(a) or is_unresolved_one(b))):
                pairs.append((a, b))
            return max(a, b, key=get_priority)

        # If a shape rule does not support symbols, it validates the concrete shapes later.
        with contextlib.suppress(MgekitError), record_constraints(unify_dims):
            return list(map(rebuild_operator(op, inputs).__getitem__, op.outputs)), pairs
        return None, pairs

    def require_equal(self, op: Operator, a: Extent, b: Extent) -> None:
        """Record a conflict between `a` and `b`, and constraints on their unresolved factors."""
        if a.input_changes != b.input_changes or (a.factors and a.example != b.example):
            self.conflicts.append(op)
        if a.example != b.example:  # a dimension of 1 that is broadcast
            return
        for extent, other in ((b, a), (a, b)):
            for factor in extent.factors:
                matching_factors = [
                    p for p in other.factors if p.outer * p.example == factor.outer * factor.example
                ]
                if factor.input_changes:
                    continue
                if not other.factors:
                    self.constraints.append((factor.source, None))
                elif len(extent.factors) == 1 and other in self.first_axes:
                    self.constraints.append((factor.source, self.first_axes[other]))
                elif len(matching_factors) == 1:
                    self.constraints.append((factor.source, matching_factors[0].source))

    def record_extents(self, old: Var, extents: Sequence[Extent], new: Var | None = None) -> Var:
        """Record the extents of `old`, and return a variable whose dims are their symbols."""
        self.extents[old] = tuple(extents)
        for position, extent in enumerate(extents):
            if extent.factors:
                self.first_axes.setdefault(extent, TensorAxis(old, position))
        dims = tuple(map(self.get_symbol, extents))
        if new is not None and (old.shape is None or (new.shape and new.dims == dims)):
            return new
        if old.shape is None:
            return old
        return old if dims == old.dims else tensors.input("value", old.dtype, dims)

    def infer_output_extents(self, old: Var, new: Var | None) -> list[Extent]:
        """The extents of an operator's output. An unknown symbol becomes a new source axis."""
        shape = old.shape or ()
        has_dims = new is not None and len(new.shape or ()) == len(shape) > 0
        dims: Shape = new.dims if new is not None and has_dims else tuple(Symbol() for _ in shape)
        extents = []
        for position, (example, dim) in enumerate(zip(shape, dims)):
            extent = self.get_extent(dim)
            if not example:  # data-dependent or empty
                extent = Extent(DATA_DEPENDENT if example is None else 0)
            elif extent is None or extent.example != example:
                extent = self._derive_extent(TensorAxis(old, position), has_dims)
                self._extents_by_symbol.setdefault(dim, extent)
            extents.append(extent)
        return extents

    def _derive_extent(self, axis: TensorAxis, has_new_symbol: bool) -> Extent:
        """The extent of an axis such as a convolution's, which inherits its input's changes."""
        inputs = [self.extents[var] for var in axis.var.owner.inputs]
        related = [extents[axis.position] for extents in inputs if len(extents) == axis.var.ndim]
        if not any(extent.factors for extent in related):
            if not has_new_symbol and axis.example in [extent.example for extent in related]:
                return Extent(axis.example)
            related = [extent for extents in inputs for extent in extents]
        input_changes = frozenset().union(*(extent.input_changes for extent in related))
        return create_symbolic_extent(axis, input_changes or frozenset(self.changes.values()))
