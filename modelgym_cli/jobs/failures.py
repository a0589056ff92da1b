"""Explains an exception that mgym did not raise on purpose."""

from pathlib import Path

from modelgym_cli.errors import MgymError, ToolError, UnavailableError, first_line
from modelgym_cli.files.outputs import NO_ROOM, write_error


def explain_failure(error: Exception, traceback_hint: str) -> MgymError:
    """Tell a lack of disk or memory, which may be gone next time, from a fault."""
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return write_error(Path(error.filename or "the output"), error)
    if isinstance(error, MemoryError) or "bad_alloc" in str(error):
        return UnavailableError("This machine ran out of memory.", "Free some, or use smaller shapes.")
    return ToolError(
        f"Unexpected {type(error).__name__}: {first_line(error)}", f"This may be a fault in mgym. {traceback_hint}"
    )
