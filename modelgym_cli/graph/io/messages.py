"""Finds every place in an ONNX message where a tensor can sit, from the schema and not from a list."""

import functools
from collections.abc import Iterator
from typing import Any


def tensors_and_holders(message: Any) -> Iterator[Any]:
    """Yield this message and each one inside it that is a tensor or could hold one, parents first."""
    pending = [message]
    while pending:
        current = pending.pop()
        yield current
        wanted = _fields_that_lead_to_tensors(current.DESCRIPTOR)
        if not wanted:
            # Listing a tensor's fields would copy its data.
            continue
        for field, value in reversed(current.ListFields()):
            if field.name in wanted:
                is_repeated = not hasattr(value, "DESCRIPTOR")
                pending += reversed(value) if is_repeated else [value]


def is_a(message: Any, type_name: str) -> bool:
    """Return whether a message has this type, whichever copy of the schema it comes from."""
    return bool(message.DESCRIPTOR.name == type_name)


@functools.cache
def _fields_that_lead_to_tensors(descriptor: Any) -> frozenset[str]:
    return frozenset(field.name for field in descriptor.fields if _leads_to_tensor(field.message_type, set()))


def _leads_to_tensor(descriptor: Any, seen: set[str]) -> bool:
    if descriptor is None or descriptor.full_name in seen:
        return False
    seen.add(descriptor.full_name)
    if descriptor.name == "TensorProto":
        return True
    return any(_leads_to_tensor(field.message_type, seen) for field in descriptor.fields)
