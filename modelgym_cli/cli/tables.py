"""Fits a table to a narrow terminal without breaking a number across lines."""

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Column, Table

# A column of cells no wider than this holds numbers or labels. A wider one holds names or sentences, which may wrap.
_SHORT_CELL = 16
_WRAPPED_WIDTH = 20
# The spaces between two columns, with the padding that gives them. The box adds one.
_PADDING_BY_GAP = {3: (0, 1, 0, 1), 2: (0, 1, 0, 0), 1: (0, 0, 0, 0)}


class FittedTable(Table):
    """Where it is too wide, it wraps its headings, then narrows its gaps and wraps its long cells."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        gaps = len(self.columns) - 1
        natural = sum(max(_widest_cell(column), cell_len(str(column.header))) for column in self.columns)
        if natural + max(_PADDING_BY_GAP) * gaps > options.max_width:
            for column in self.columns:
                if (widest := _widest_cell(column)) <= _SHORT_CELL:
                    column.width = max([1, widest, *map(cell_len, str(column.header).split())])
            needed = sum(column.width or min(_widest_cell(column), _WRAPPED_WIDTH) for column in self.columns)
            fitting = (gap for gap in _PADDING_BY_GAP if needed + gap * gaps <= options.max_width)
            self.padding = _PADDING_BY_GAP[next(fitting, 1)]
        yield from super().__rich_console__(console, options)


def _widest_cell(column: Column) -> int:
    return max((cell_len(line) for cell in column.cells for line in str(cell).splitlines()), default=0)
