"""The self-test's worker, but TensorRT is given a wrong weight, so that only running the engine can tell."""

import runpy

import onnx_ir as ir

from modelgym_cli.api.build import plan

compile_model = plan.compile_model


def compile_with_a_wrong_weight(compiler, model, *rest):
    weight = max(model.graph.initializers.values(), key=lambda value: value.const_value.size)
    values = weight.const_value.numpy().copy()
    values[:8] *= -1
    weight.const_value = ir.tensor(values, name=weight.name)
    return compile_model(compiler, model, *rest)


if __name__ == "__main__":
    plan.compile_model = compile_with_a_wrong_weight
    runpy.run_module("modelgym_cli.api.selftest.steps", run_name="__main__")
