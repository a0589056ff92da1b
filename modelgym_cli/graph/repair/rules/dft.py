"""Writes a DFT of a fixed length as a product with its matrix.

before:  y = DFT<axis = 1>(x)                        x: [batch, n, real and imaginary]
after:   y = Einsum<"abc,bcyz->ayz">(x, matrix)      which stays in fp32
"""

from string import ascii_lowercase

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.transforms import mark_as_transform
from modelgym_cli.graph.editing import input_at, inputs_of, lazy_tensor
from modelgym_cli.graph.repair.known import MOST_ELEMENTS, known_to, least_elements, size_of, vector_of
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.tensors.feeds import Array

# From here on the axis is an input, and has another default.
_AXIS_INPUT_OPSET = 20


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    signal = inputs_of(node)[0]
    sizes = known_to(writer).sizes(signal)
    axis = _axis(node, writer) % len(sizes)
    inverse, onesided = (bool(node.attributes.get_int(name, 0)) for name in ("inverse", "onesided"))
    length = _length(node, writer, sizes[axis], from_half=inverse and onesided)
    parts = sizes[-1]
    if parts is None or signal.dtype is None:
        raise Declined("it is not known whether its input is real or complex")

    half = length // 2 + 1
    # A longer input is cut. A shorter one counts as padded with zeros, which need no rows in the matrix.
    rows = half if inverse and onesided else length
    rows = min(rows, sizes[axis] or rows)
    shape = (rows, parts, half if onesided and not inverse else length, 1 if inverse and onesided else 2)
    if least_elements(shape) > MOST_ELEMENTS:
        raise Declined(f"the matrix for a length of {length} would take {least_elements(shape) * 4 >> 20} MB")
    matrix = writer.constant(lazy_tensor(lambda: _matrix(shape, length, inverse), ir.DataType.FLOAT, shape))
    if sizes[axis] is None:
        matrix = writer.add("Slice", matrix, [0], vector_of(writer, size_of(writer, signal, axis)), [0])
    values = signal if sizes[axis] == rows else writer.add("Slice", signal, [0], [rows], [axis])

    is_fp32 = signal.dtype == ir.DataType.FLOAT
    values = values if is_fp32 else writer.add("Cast", values, to=ir.DataType.FLOAT)
    axes = ascii_lowercase[: len(sizes)]
    equation = f"{axes},{axes[axis]}{axes[-1]}yz->{axes[:-1].replace(axes[axis], 'y')}z"
    result = mark_as_transform(writer.add("Einsum", values, matrix, equation=equation))
    return [result if is_fp32 else writer.add("Cast", result, to=signal.dtype)]


def _axis(node: ir.Node, writer: Writer) -> int:
    if writer.opset < _AXIS_INPUT_OPSET:
        return node.attributes.get_int("axis", 1)
    axis = [-2] if input_at(node, 2) is None else known_to(writer).integers(node.inputs[2])
    if axis is None:
        raise Declined("its axis is not constant")
    return axis[0]


def _length(node: ir.Node, writer: Writer, size: int | None, from_half: bool) -> int:
    if input_at(node, 1) is None and size is not None:
        return 2 * (size - 1) if from_half else size
    stated = known_to(writer).integers(input_at(node, 1))
    if stated is None:
        raise Declined("its length is not fixed")
    return stated[0]


def _matrix(shape: tuple[int, int, int, int], length: int, inverse: bool) -> Array:
    """Return what each input's real and imaginary part adds to each output's."""
    rows, parts_in, columns, parts_out = shape
    roots = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length) / (length if inverse else 1)
    rotations = np.array([[roots.real, roots.imag], [-roots.imag, roots.real]], np.float32)[:parts_in, :parts_out]
    matrix = rotations[:, :, np.outer(np.arange(rows), np.arange(columns)) % length].transpose(2, 0, 3, 1)
    if parts_out == 1:
        # In half a spectrum, each frequency but 0 and Nyquist's also stands for its mirror image.
        matrix[1 : (length + 1) // 2] *= 2
    return np.ascontiguousarray(matrix)


RULE = Rule(name="dft", operators=frozenset({"DFT"}), rewrite=_rewrite, needs_shapes=True)
