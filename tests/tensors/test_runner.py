import re
from dataclasses import dataclass

import pytest

from modelgym_cli import InputError
from modelgym_cli.tensors.runner import Runner, check_interface
from modelgym_cli.tensors.signature import Signature, TensorSpec

X = TensorSpec("x", "float64", ("batch", 4))
Y = TensorSpec("y", "float64", ("batch", 2))
MODEL = Signature((X,), (Y,))


@dataclass
class Stub:
    inputs: tuple
    outputs: tuple
    profiles: tuple = ()

    def run(self, inputs, *, poison_outputs=False):
        return {}


def test_a_runner_needs_no_base_class():
    assert isinstance(Stub((X,), (Y,)), Runner)
    assert not isinstance(MODEL, Runner)


def test_other_types_other_sizes_and_extra_outputs_are_accepted():
    runner = Stub((TensorSpec("x", "float32", (1, 4)),), (Y, TensorSpec("extra", "float32", (1,))))
    check_interface(MODEL, runner, "the stub")


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        (Stub((Y,), (Y,)), "takes x [batch, 4], but the stub takes y [batch, 2]"),
        (Stub((TensorSpec("x", "float64", (4,)),), (Y,)), "takes x [batch, 4], but the stub takes x [4]"),
        (Stub((X,), (X,)), "gives y, but the stub gives only x [batch, 4]"),
    ],
    ids=["another name", "another rank", "a missing output"],
)
def test_another_interface_is_refused(runner, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_interface(MODEL, runner, "the stub")
