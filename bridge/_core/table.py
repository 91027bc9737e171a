"""Tables as text and as HTML, with every cell escaped."""

import html
from collections.abc import Sequence

from bridge._core.errors import printable

Rows = Sequence[Sequence[object]]


def text_table(header: Sequence[str], rows: Rows) -> str:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def escape(text: object) -> str:
    return html.escape(printable(text))


def html_table(header: Sequence[str], rows: Rows) -> str:
    def line(tag: str, row: Sequence[object]) -> str:
        cells = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    body = "\n".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>\n{body}</tbody></table>"


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
