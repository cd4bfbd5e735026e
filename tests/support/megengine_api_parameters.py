"""Finds the parameters of the compatibility layer that can have no effect, from its source."""

import ast
import collections
from pathlib import Path

#: Python's protocols define the signatures of the other special methods.
SPECIAL_METHODS = "__init__", "__call__"
#: A read in these methods only displays a value.
DISPLAY_METHODS = "__repr__", "_module_info_string"
#: A statement that calls one of these only validates its argument.
VALIDATORS = "as_device", "resolve_compute_mode"


def is_attribute_of_self(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"


def iterate_functions(tree):
    """Yield each function or method of a module, with its class or None."""
    for node in tree.body:
        owner = node if isinstance(node, ast.ClassDef) else None
        for member in node.body if owner else [node]:
            if isinstance(member, ast.FunctionDef):
                yield owner, member


class AttributeReads:
    """The attributes that are read. A read through `self` counts only for related classes."""

    def __init__(self, trees):
        self.names_by_class = collections.defaultdict(set)  # None has those of other receivers
        self.base_names = collections.defaultdict(set)
        for tree in trees:
            for owner, function in iterate_functions(tree):
                if function.name in DISPLAY_METHODS:
                    continue
                for node in ast.walk(function):
                    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                        key = owner.name if owner and is_attribute_of_self(node) else None
                        self.names_by_class[key].add(node.attr)
            for node in ast.walk(tree):
                for base in node.bases if isinstance(node, ast.ClassDef) else ():
                    self.base_names[node.name].add(ast.unparse(base).rpartition(".")[2])

    def find_ancestors(self, class_name):
        names = {class_name}
        while (
            new_names := {base for name in names for base in self.base_names.get(name, ())} - names
        ):
            names |= new_names
        return names

    def is_read(self, class_name, attribute):
        lineages = map(self.find_ancestors, [class_name, *self.base_names])
        related = {name for lineage in lineages if class_name in lineage for name in lineage}
        return any(attribute in self.names_by_class[name] for name in [None, *related])


def find_inert_nodes(owner, function, reads):
    """Yield the names that `function` only validates, or stores in an attribute that is unread."""
    for node in ast.walk(function):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            if ast.unparse(node.value.func) in VALIDATORS:
                yield from ast.walk(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and owner and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            pairs = [(targets, node.value)]
            if isinstance(targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = [([x], value) for x, value in zip(targets[0].elts, node.value.elts)]
            for targets, value in pairs:
                if all(
                    is_attribute_of_self(x) and not reads.is_read(owner.name, x.attr)
                    for x in targets
                ) and not any(isinstance(x, ast.Call) for x in ast.walk(value)):
                    yield from ast.walk(value)


def find_unused_parameters(directory):
    """Return "module:function(parameter)" for each public parameter that affects nothing."""
    trees = {path: ast.parse(path.read_bytes()) for path in Path(directory).rglob("*.py")}
    reads, unused = AttributeReads(trees.values()), set()
    for path, tree in trees.items():
        module_name = ".".join(path.relative_to(directory).with_suffix("").parts)
        for owner, function in iterate_functions(tree):
            is_private = function.name.startswith("_") and function.name not in SPECIAL_METHODS
            statements = function.body[ast.get_docstring(function) is not None :]
            if is_private or (statements and isinstance(statements[0], ast.Raise)):
                continue
            inert_nodes = set(find_inert_nodes(owner, function, reads))
            used_names = {
                node.id
                for statement in statements
                for node in ast.walk(statement)
                if isinstance(node, ast.Name) and node not in inert_nodes
            }
            name = f"{owner.name}.{function.name}" if owner else function.name
            unused |= {
                f"{module_name.removesuffix('.__init__')}:{name.removesuffix('.__init__')}({x.arg})"
                for x in ast.walk(function.args)
                if isinstance(x, ast.arg) and x.arg not in {"self", "cls", *used_names}
            }
    return unused
