"""Stand-ins for TensorRT 10 and 11, whose libraries cannot be installed where CI runs.

Names, enums and signatures come from NVIDIA's real bindings. Behaviour does not: a "plan" is the
ONNX graph, run by ONNX Runtime in host memory that poses as a GPU.
"""

import importlib.machinery
import sys


def install():
    """Put the stand-ins in the place of the `tensorrt` module and the CUDA driver, for this process."""
    from cuda.bindings import driver as real_driver

    from modelgym_cli.trt import cuda
    from tests.support.stand_in import driver, tensorrt

    module = tensorrt.make_module()
    module.__spec__ = importlib.machinery.ModuleSpec("tensorrt", None)
    sys.modules["tensorrt"] = module
    fake = driver.Driver(real_driver)
    cuda.driver = lambda: fake
