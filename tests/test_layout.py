"""The rules of the package's layout that the import contracts in pyproject.toml cannot see."""

import ast
from pathlib import Path

import pytest

import modelgym_cli

PACKAGE = Path(modelgym_cli.__file__).parent

# The functions that import a module, or look for one, from its name in a string.
IMPORTERS = {"require", "import_module", "find_spec", "__import__"}
# Stands for a name that is only known at run time.
COMPUTED = "<computed>"

# The folders and files that may load each package by name.
ALLOWED = {
    # A command checks for the extra before it imports `export`.
    "torch": ("export/", "api/export.py", "api/verify/", "api/bench/"),
    # Spectrograms come from the model's own feature extractor.
    "transformers": ("export/", "data/audio.py"),
    "tensorrt": ("trt/",),
    "tensorrt_rtx": ("trt/",),
    "cuda": ("trt/",),
    "onnxruntime": ("cpu/",),
    "rich": ("cli/",),
    "typer": ("cli/",),
    # Anywhere else, these two would be a way around the layers.
    "modelgym_cli": ("__init__.py", "compat/"),
    COMPUTED: ("__init__.py", "compat/", "errors.py", "trt/sdk.py"),
}


def importer_names(tree):
    """Return what a file calls the importers, including after `import ... as`."""
    names = set(IMPORTERS)
    for node in ast.walk(tree):
        if isinstance(node, ast.alias) and node.name in IMPORTERS and node.asname:
            names.add(node.asname)
    return names


def package_named_by(call):
    """Return the top-level package that a call to an importer names."""
    keywords = [keyword.value for keyword in call.keywords if keyword.arg in ("module", "name")]
    match call.args or keywords:
        case [ast.Constant(value=str(name)), *_]:
            pass
        case [ast.JoinedStr(values=[ast.Constant(value=name), *_]), *_] if "." in name:
            pass
        case _:
            return COMPUTED
    # A relative name starts with a dot.
    return name.partition(".")[0] or "modelgym_cli"


def misplaced_imports(path, source):
    """Return a line for each package that the file at `path`, inside the package, loads by name but may not."""
    tree = ast.parse(source)
    importers = importer_names(tree)
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in importers:
            package = package_named_by(node)
            if package in ALLOWED and not path.startswith(ALLOWED[package]):
                found.append(f"{path}:{node.lineno} loads {package}")
    return found


def test_packages_are_loaded_by_name_only_in_their_own_layers():
    sources = {file.relative_to(PACKAGE).as_posix(): file.read_text("utf-8") for file in PACKAGE.rglob("*.py")}
    assert "tensors/feeds.py" in sources
    found = []
    for path, source in sources.items():
        found += misplaced_imports(path, source)
    assert found == []


@pytest.mark.parametrize(
    ("planted", "package"),
    [
        ('require("torch", "export", "Casting")', "torch"),
        ('errors.require(module="transformers", extra="export", purpose="Casting")', "transformers"),
        ('importlib.import_module("torch.nn")', "torch"),
        ('importlib.import_module(f"torch.{name}")', "torch"),
        ('importlib.util.find_spec("tensorrt")', "tensorrt"),
        ('from importlib import import_module as load; load("onnxruntime")', "onnxruntime"),
        ('__import__("modelgym_cli.api.build")', "modelgym_cli"),
        ('importlib.import_module("..api.build", __package__)', "modelgym_cli"),
        ('require(name, "export", "Casting")', COMPUTED),
    ],
)
def test_a_planted_call_in_a_low_layer_is_caught(planted, package):
    assert misplaced_imports("tensors/feeds.py", planted) == [f"tensors/feeds.py:1 loads {package}"]


def test_the_root_of_the_package_has_at_most_six_files():
    files = sorted(path.name for path in PACKAGE.iterdir() if path.is_file() and not path.name.startswith("."))
    assert len(files) <= 6, files
