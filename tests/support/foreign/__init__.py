"""Small graphs that TensorRT refuses as they are.

Each module here has `GRAPHS`, which gives by name a function that saves a graph at a path and returns the flags that
its build needs.
"""

import importlib
import pkgutil


def foreign_graphs():
    """Every module's graphs, by 'module-name'."""
    graphs = {}
    for module in pkgutil.iter_modules(__path__):
        found = importlib.import_module(f"{__name__}.{module.name}").GRAPHS
        graphs |= {f"{module.name}-{name}": save for name, save in found.items()}
    return graphs
