"""Where mgym's commands read their arguments, or show their help, otherwise than Typer's do."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

_NUMBER = r"[0-9]*\.?[0-9]+"
# The flags that take a list with commas, and what an item of each looks like.
_LIST_ITEMS = {
    "--backends": "onnx|trt|torch",
    "--batch-sizes": _NUMBER,
    "--compute-capability": _NUMBER,
    "--mean": _NUMBER,
    "--std": _NUMBER,
}


class Command(TyperCommand):
    """A command whose lists may be typed with spaces, and whose help shows no type beside a switch."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, join_lists(args))

    def format_help(self, ctx: Any, formatter: Any) -> None:
        hide_switch_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


def hide_switch_types(parameters: Sequence[Any]) -> None:
    """Keep `<bool>` out of the help, where it suggests that a switch takes a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""


def join_lists(words: Sequence[str]) -> list[str]:
    """Turn `--batch-sizes 1 8 32` into `--batch-sizes 1,8,32`. A word that names a file stays an argument."""
    joined: list[str] = []
    for word in words:
        flag = joined[-2].replace("_", "-") if len(joined) > 1 else ""
        if flag in _LIST_ITEMS and _continues_list(word, _LIST_ITEMS[flag]):
            joined[-1] = f"{joined[-1].rstrip(',')},{word}"
        else:
            joined.append(word)
    return joined


def _continues_list(word: str, item: str) -> bool:
    is_items = re.fullmatch(rf"({item})(,({item}))*,?", word, re.IGNORECASE)
    return bool(is_items) and not Path(word).exists()
