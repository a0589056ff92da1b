"""Gives the head one text to a row again, so that it can stay as it is.

    before:  head(hidden, mask)
    after:   head(hidden.reshape(rows * L, ...)[tokens], tokens >= 0)

A head that reads only first tokens gets only those, and takes over what follows the last attention. Mean pooling
gathers only one token too, from a product that has given each token the mean of its own text.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import READS_SHAPE_ONLY, Editor, inputs_of, op_of
from modelgym_cli.graph.packing.probing import Survey, cannot_pack
from modelgym_cli.graph.packing.sums import summed_tensor
from modelgym_cli.graph.packing.trunk import Split, picks_first_token


def reads_first_tokens_only(survey: Survey, split: Split) -> bool:
    """Return whether the head needs nothing of a text but its first token."""
    is_masked = not split.masked.isdisjoint(split.in_head)
    return not is_masked and all(picks_first_token(node, survey) for node in split.poolings)


class HeadCopier:
    """Copies the head, with the side tensors that it reads, onto texts that `tokens` gathers from the rows.

    `still_packed` holds the nodes that must run on the rows in any case. New nodes are left to be sorted.
    """

    def __init__(
        self,
        editor: Editor,
        survey: Survey,
        split: Split,
        *,
        segments: ir.Value,
        tokens: ir.Value,
        still_packed: Collection[ir.Node],
    ) -> None:
        self._editor = editor
        self._survey = survey
        self._split = split
        self._segments = segments
        self._tokens = tokens
        self._still_packed = still_packed
        self._first_only = reads_first_tokens_only(survey, split)
        self._firsts = self._indices = tokens
        if not self._first_only:
            self._firsts = self._add("Slice", tokens, *(self._integers([each]) for each in (0, 1, 1)))
            # A text's own first token stands in for its padding.
            self._indices = self._add("Max", tokens, self._firsts)
        self._copies: dict[ir.Value, ir.Value] = {}
        self.gathered: list[ir.Value] = []
        """The trunk's tensors that the head reads."""

    def copy(self, value: ir.Value) -> ir.Value:
        """Return the tensor as it is with one text to a row."""
        if value not in self._survey.varying:
            return value
        if value not in self._copies:
            node = value.producer()
            if value is self._survey.mask:
                is_real = self._add("Greater", self._tokens, self._editor.constant("none", np.array(-1, np.int32)))
                self._copies[value] = self._add("Cast", is_real, to=int(value.dtype or 0))
            elif node is None or self._is_handed_over(value, node):
                self._copies[value] = self._gather(value)
            elif (summed := self._summed_in_rows(node)) is not None:
                self._copies[value] = self._sum_of_each_text(summed, keeps_axis=self._rank(value) == 3)
            else:
                self._copy_node(node)
        return self._copies[value]

    def _is_handed_over(self, value: ir.Value, node: ir.Node) -> bool:
        """Return whether the trunk computes this tensor, and the head only gathers it."""
        survey, split = self._survey, self._split
        if value not in survey.content or value in split.in_head or value in split.masked:
            return False
        if not survey.is_per_token(value):
            if node in split.encoder and survey.token_axes(value) > 1:
                raise cannot_pack(node, "is a part of attention that the model's head reads")
            return False
        if not self._first_only or node in self._still_packed:
            return True
        operands = [each for each in inputs_of(node) if each in survey.varying]
        return not all(each in survey.content and survey.is_per_token(each) for each in operands)

    def _gather(self, value: ir.Value) -> ir.Value:
        self.gathered.append(value)
        widths = [axis.factor for axis in self._survey.axes(value)[2:]]
        return self._add("Gather", self._add("Reshape", value, self._integers([-1, *widths])), self._indices)

    def _summed_in_rows(self, node: ir.Node) -> ir.Value | None:
        """Return the trunk's tensor of which this node is the masked sum, if it is one."""
        summed = summed_tensor(node, self._survey) if node in self._split.poolings else None
        producer = None if summed is None else summed.producer()
        if summed is None or producer is None or not self._is_handed_over(summed, producer):
            return None
        return summed

    def _sum_of_each_text(self, value: ir.Value, keeps_axis: bool) -> ir.Value:
        """Return each text's mean times its length. The mean comes first, since a sum could overflow in 16 bits."""
        self.gathered.append(value)
        one, two, fp32 = self._integers([1]), self._integers([2]), int(ir.DataType.FLOAT)
        of_row, of_column = (self._add("Unsqueeze", self._segments, axis) for axis in (two, one))
        is_same_text = self._add("Cast", self._add("Equal", of_row, of_column), to=fp32)
        shares = self._add("Div", is_same_text, self._add("ReduceSum", is_same_text, two))
        width = self._survey.axes(value)[2].factor
        flat = self._add("Reshape", self._add("MatMul", shares, value), self._integers([-1, width]))
        means = self._add("Gather", flat, self._add("Squeeze", self._firsts, one))
        lengths = self._add("ReduceSum", self._add("Cast", self.copy(self._survey.mask), to=fp32), one)
        sums = self._add("Mul", means, lengths)
        return self._add("Unsqueeze", sums, one) if keeps_axis else sums

    def _copy_node(self, node: ir.Node) -> None:
        op, data = op_of(node), inputs_of(node)[0]
        if self._first_only and op == "Gather" and node in self._split.poolings and not self._rank(node.inputs[1]):
            self._copies[node.outputs[0]] = self._add("Squeeze", self.copy(data), self._integers([1]))
            return
        if op in READS_SHAPE_ONLY and self._survey.is_per_token(data) and len(self._survey.axes(data)) == 2:
            inputs: list[ir.Value | None] = [self._tokens]
        else:
            inputs = [None if value is None else self.copy(value) for value in node.inputs]
        outputs = [ir.Value(name=self._editor.fresh(f"{value.name}.texts")) for value in node.outputs]
        # The copy takes the node's name, which --keep-fp32 may refer to.
        name, node.name = node.name, self._editor.fresh(f"{node.name}.rows")
        attributes = list(node.attributes.values())
        self._editor.model.graph.append(
            ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name)
        )
        self._copies.update(zip(node.outputs, outputs, strict=True))

    def _rank(self, value: ir.Value | None) -> int:
        return 0 if value is None else len(self._survey.axes(value))

    def _integers(self, values: Sequence[int]) -> ir.Value:
        return self._editor.constant("packing.sizes", np.array(values, np.int64))

    def _add(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = self._editor.node(op, inputs, f"packing.texts.{op.lower()}", None, attributes)
        self._editor.model.graph.append(node)
        return node.outputs[0]
