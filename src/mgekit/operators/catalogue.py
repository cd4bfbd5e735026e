"""Importing this module registers every operator.

It imports each module of each operator family, so a new module does not have to be listed.
"""

import importlib
import pkgutil

from mgekit import operators

for _module in pkgutil.walk_packages(operators.__path__, f"{operators.__name__}."):
    importlib.import_module(_module.name)
