"""Makes the parts of the reference pages that come from the code. Run it as `python -m docs.generate`.

In a page, such a part lies between `<!-- generated: NAME -->` and `<!-- end -->`. The rest is written by hand.
"""

import re
from pathlib import Path

from docs.generate import api, cli, formats

FOLDER = Path(__file__).parents[1]
# For each page, the function that returns its parts by name.
PAGES = {"cli.md": cli.parts, "python.md": api.parts, "formats.md": formats.parts}
_PART = re.compile(r"<!-- generated: ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def regenerated(name):
    """Return the text of a page with its generated parts up to date."""
    text, parts = (FOLDER / name).read_text(), PAGES[name]()
    if sorted(_PART.findall(text)) != sorted(parts):
        raise ValueError(f"docs/{name} must have one marker for each of: {', '.join(parts)}.")
    return _PART.sub(lambda part: f"<!-- generated: {part[1]} -->\n\n{parts[part[1]]}\n\n<!-- end -->", text)
