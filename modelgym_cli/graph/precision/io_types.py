"""Gives a finished graph the inputs and outputs that --uint8-images and --io-dtype ask for.

Before:  image (fp32, NCHW) -> ... -> y (fp32)
After:   image (uint8, NHWC) -> Cast(fp32) -> Transpose -> Mul -> Add -> ... -> Cast(fp16) -> y (fp16)

This comes after every other pass. So calibration and the speed rewrites see the source's own input, and the pixels
are normalized in fp32, as the host would have done it.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import Editor, op_of
from modelgym_cli.tensors.engine_io import TO_CHANNELS_FIRST, EngineIo, ImageInput

_FP32, _FP16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
_OTHER_FLOATS = frozenset({_FP32, ir.DataType.BFLOAT16})


def set_io_types(model: ir.Model, io: EngineIo) -> None:
    """Change the graph's inputs and outputs in place. They keep their names."""
    graph, editor = model.graph, Editor(model)
    if io.image:
        (value,) = [value for value in graph.inputs if value.name == io.image.name]
        _take_pixels(editor, value, io.image)
    if not io.fp16:
        return
    for value in graph.inputs:
        if value.dtype in _OTHER_FLOATS and not value.is_initializer():
            _take_fp16(editor, value)
    for index, value in enumerate(graph.outputs):
        if value.dtype in _OTHER_FLOATS:
            _give_fp16(editor, index)


def _take_pixels(editor: Editor, value: ir.Value, image: ImageInput) -> None:
    assert value.shape is not None
    assert value.dtype is not None
    readers, first, name = value.uses(), editor.model.graph[0], image.name
    channels = len(image.scale)
    by_channel = (channels, 1, 1) if image.is_channels_first else (channels,)

    result = editor.before(first, "Cast", [value], f"{name}.pixels", _FP32, {"to": _FP32.value})
    if image.is_channels_first:
        result = editor.before(first, "Transpose", [result], f"{name}.planes", _FP32, {"perm": TO_CHANNELS_FIRST})
    if image.is_bgr:
        order = editor.constant(f"{name}.order", np.arange(channels)[::-1].copy())
        axis = 1 if image.is_channels_first else 3
        result = editor.before(first, "Gather", [result, order], f"{name}.bgr", _FP32, {"axis": axis})
    scale = editor.constant(f"{name}.scale", np.array(image.scale, np.float32).reshape(by_channel))
    offset = editor.constant(f"{name}.offset", np.array(image.offset, np.float32).reshape(by_channel))
    result = editor.before(first, "Mul", [result, scale], f"{name}.scaled", _FP32)
    result = editor.before(first, "Add", [result, offset], f"{name}.normalized", _FP32)
    if value.dtype != _FP32:
        result = editor.before(first, "Cast", [result], f"{name}.rounded", value.dtype, {"to": value.dtype.value})

    for node, index in readers:
        node.replace_input_with(index, result)
    value.type = ir.TensorType(ir.DataType.UINT8)
    value.shape = ir.Shape([*image.engine_shape(value.shape.dims)[:3], channels])


def _take_fp16(editor: Editor, value: ir.Value) -> None:
    assert value.dtype is not None
    # A Cast takes any type.
    readers = [(node, index) for node, index in value.uses() if op_of(node) != "Cast"]
    if readers:
        cast = editor.cast(value, value.dtype)
        editor.model.graph[0].prepend(cast)
        for node, index in readers:
            node.replace_input_with(index, cast.outputs[0])
    value.type = ir.TensorType(_FP16)


def _give_fp16(editor: Editor, index: int) -> None:
    graph = editor.model.graph
    value = graph.outputs[index]
    producer = value.producer()
    if producer is not None and op_of(producer) == "Cast" and not value.uses():
        producer.attributes["to"] = ir.AttrInt64("to", _FP16.value)
        value.type = ir.TensorType(_FP16)
    else:
        editor.cast_output(graph, index, _FP16)
