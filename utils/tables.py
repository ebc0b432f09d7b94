"""Aligned columns for the terminal."""

import io
import re
from collections.abc import Mapping, Sequence

# What would move the cursor, start an escape sequence or reverse the text after it.
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NEVER_WRAP = 1 << 30


def table(rows: Sequence[Mapping[str, object]], otherwise: str, labels: int | None = None) -> str:
    """The first row's keys are the headings. `otherwise` is for no rows."""
    if not rows:
        return otherwise
    return aligned([list(rows[0]), *(list(row.values()) for row in rows)], labels=labels)


def aligned(
    lines: Sequence[Sequence[object]], *, labels: int | None = None, widths: Sequence[int] = ()
) -> str:
    """Shows each cell as it is written, with its control characters escaped.

    The columns after the first `labels` hold figures, and are set to the right. `widths` are
    the columns' least, so that lines printed one at a time line up.
    """
    # Rich comes with transformers, so a bare GPU image has it.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2, 0, 0), pad_edge=True, collapse_padding=False)
    for index in range(len(lines[0])):
        grid.add_column(
            justify="left" if labels is None or index < labels else "right",
            min_width=widths[index] if widths else None,
        )
    for line in lines:
        grid.add_row(*(Text(escaped(str(cell))) for cell in line))
    output = io.StringIO()
    Console(file=output, width=_NEVER_WRAP, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def escaped(text: str) -> str:
    """Safe to print: a control character is shown as `\\x1b`."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
