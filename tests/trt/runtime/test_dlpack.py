"""Running an engine on tensors that are already on the GPU."""

import copy
import math

import numpy as np
import pytest

from modelgym_cli import InputError
from modelgym_cli.trt import cuda
from modelgym_cli.trt.runtime.dlpack import DeviceTensor
from tests.support.graphs import normal, relative_l2, run_exact

pytestmark = pytest.mark.gpu


def on_device(engine, array):
    """Return mgym's own DLPack tensor with these values, so that no other GPU library is needed."""
    with engine._device.current():
        tensor = DeviceTensor(engine._device, array.shape, array.dtype.name)
        staging = cuda.Buffer(engine._device.stream)
        staging.reserve(array.nbytes)
        staging.view(array.shape, tensor.dtype)[...] = array
        cuda.checked(
            cuda.driver().cuMemcpyHtoDAsync(tensor.address, staging.host_address, array.nbytes, engine._device.stream)
        )
        engine._device.synchronize()
        staging.free()
    return tensor


def on_host(engine, tensor):
    with engine._device.current():
        staging = cuda.Buffer(engine._device.stream)
        size = math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
        staging.reserve(size)
        cuda.checked(cuda.driver().cuMemcpyDtoHAsync(staging.host_address, tensor.address, size, engine._device.stream))
        engine._device.synchronize()
        array = staging.view(tensor.shape, tensor.dtype).copy()
        staging.free()
    return array


def test_outputs_are_allocated_or_written_in_place(mlp_engine):
    x = normal(4, 64)
    expected = mlp_engine.run({"x": x})["logits"]
    made = mlp_engine.run_on_device({"x": on_device(mlp_engine, x)})["logits"]
    np.testing.assert_array_equal(on_host(mlp_engine, made), expected)
    into = on_device(mlp_engine, np.zeros_like(expected))
    assert mlp_engine.run_on_device({"x": x}, {"logits": into})["logits"] is into
    np.testing.assert_array_equal(on_host(mlp_engine, into), expected)


def test_tensors_that_do_not_fit_are_refused(mlp_engine):
    def zeros(*shape, dtype="float32"):
        return on_device(mlp_engine, np.zeros(shape, dtype))

    x = zeros(4, 64)
    for inputs, outputs, message in [
        ({"x": zeros(4, 64, dtype="float16")}, None, "float16 on the GPU"),
        ({"x": zeros(4, 64, dtype="bfloat16")}, None, "bfloat16 on the GPU"),
        ({"x": zeros(4, 63)}, None, "The model takes"),
        ({"y": x}, None, "no input 'y'"),
        ({"x": x}, {"y": zeros(4, 10)}, "no output 'y'"),
        ({"x": x}, {"logits": zeros(3, 10)}, "must be float32 4x10"),
        ({"x": x}, {"logits": np.zeros((4, 10), "float32")}, "not on GPU"),
    ]:
        with pytest.raises(InputError, match=message):
            mlp_engine.run_on_device(inputs, outputs)


def test_tensors_that_are_not_aligned_are_copied(mlp_engine):
    values = normal(5, 64)
    x, whole = on_device(mlp_engine, values), on_device(mlp_engine, np.zeros((5, 10), np.float32))
    into = copy.copy(whole)
    x.shape, x.address = (4, 64), x.address + 4
    into.shape, into.address = (4, 10), into.address + 40
    mlp_engine.run_on_device({"x": x}, {"logits": into})
    expected = mlp_engine.run({"x": values.ravel()[1:257].reshape(4, 64)})["logits"]
    np.testing.assert_array_equal(on_host(mlp_engine, whole), [np.zeros(10), *expected])


def test_tensors_are_borrowed_with_the_engines_gpu_current(mlp_engine, monkeypatch):
    share = DeviceTensor.__dlpack__
    current = []

    def noting_the_context(tensor, **options):
        current.append(int(cuda.checked(cuda.driver().cuCtxGetCurrent())))
        return share(tensor, **options)

    monkeypatch.setattr(DeviceTensor, "__dlpack__", noting_the_context)
    x, into = on_device(mlp_engine, normal(4, 64)), on_device(mlp_engine, normal(4, 10))
    mlp_engine.run_on_device({"x": x}, {"logits": into})
    assert current == [int(mlp_engine._device._context)] * 2


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.mark.real_gpu
def test_pytorch_tensors_go_in_and_out_without_a_copy(mlp_engine, torch):
    x = torch.empty(4, 64, device="cuda")
    into = torch.empty(4, 10, device="cuda")
    for seed in range(4):
        x.copy_(torch.from_numpy(normal(4, 64, seed=seed)))
        assert mlp_engine.run_on_device({"x": x}, {"logits": into})["logits"] is into
        assert relative_l2(into.cpu().numpy(), run_exact("m.onnx", x=x.cpu().numpy())["logits"]) < 5e-3
    assert mlp_engine._pool.contexts[((4, 64),)].graph is not None

    made = mlp_engine.run_on_device({"x": x})["logits"]
    shared = torch.from_dlpack(made)
    assert shared.data_ptr() == made.address
    np.testing.assert_array_equal(mlp_engine.run({"x": x.cpu().numpy()})["logits"], into.cpu().numpy())

    # PyTorch's tensor alone keeps the memory.
    del made
    mlp_engine.close()
    assert torch.equal(shared, into)


@pytest.mark.real_gpu
def test_pytorch_tensors_that_do_not_fit_are_refused(mlp_engine, torch):
    x = torch.zeros(4, 64, device="cuda")
    into = torch.zeros(4, 10, device="cuda")
    for tensor, outputs, message in [
        (x.half(), None, "float16 on the GPU"),
        (x.T.contiguous().T, None, "not contiguous"),
        (x[:, :63].contiguous(), None, "The model takes"),
        (x, {"logits": into[:3]}, "must be float32 4x10"),
        (x, {"logits": into.cpu()}, "not on GPU"),
    ]:
        with pytest.raises(InputError, match=message):
            mlp_engine.run_on_device({"x": tensor}, outputs)
