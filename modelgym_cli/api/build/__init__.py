"""`build`: from an ONNX file to an engine and its manifest.

`builder` turns keywords into a `BuildSpec`, `run` handles the user's files, and `plan` rewrites and compiles.
"""

from modelgym_cli.api.build.builder import TensorRTBuilder
from modelgym_cli.api.build.results import BuildResult
from modelgym_cli.api.build.run import build_engine

__all__ = ["BuildResult", "TensorRTBuilder", "build_engine"]
