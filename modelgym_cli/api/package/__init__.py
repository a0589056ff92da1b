"""Puts a model into a Triton Inference Server model repository.

`run` is the outline. `plan` prepares an engine for the TensorRT backend, and `raw` a pipeline for the Python backend,
in which `backend` runs. `repository` writes either.
"""

from modelgym_cli.api.package.run import PackageResult, package

__all__ = ["PackageResult", "package"]
