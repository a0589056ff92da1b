"""Takes what identifies a user or a machine out of an error's text, so that a report can be shared."""

import os
import pwd
import re
import socket
import sys
import tempfile
from contextlib import suppress

_IN_A_PATH = r"""[^\s'"`,;()\[\]{}<>]"""
# A quoted text with a slash may be a path with spaces in it. Terms in capitals, such as Q/DQ and I/O, are no paths.
_PATH = re.compile(rf"""(?<!\w)(['"`])[^'"`]*/[^'"`]*\1|(?<!{_IN_A_PATH})(?![A-Z]+/[A-Z]+\b(?!/)){_IN_A_PATH}*/\S*""")
_ADDRESS = re.compile(r"\S+@\S+")


def anonymous(text: str) -> str:
    """Return the text with a placeholder for each path, address, user name and host name."""
    # These folders may have spaces in their names, where the pattern would stop.
    folders = {tempfile.gettempdir(), sys.prefix, *sys.path, os.environ.get("HOME", "")}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(folder, folder.replace(" ", "_"))
    text = _ADDRESS.sub("<address>", _PATH.sub("<path>", text))
    names = "|".join(map(re.escape, sorted(_names(), key=len, reverse=True)))
    return re.sub(rf"(?<![a-z0-9<])(?:{names})(?![a-z0-9>])(?:\.[\w-]+)*", "<name>", text, flags=re.IGNORECASE)


def _names() -> set[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    names.update(os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER", "HOSTNAME"))
    # A container's user may have no entry.
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    return names - {""}
