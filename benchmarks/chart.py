"""`python -m benchmarks.chart`: draw docs/images/drain.svg from docs/benchmarks.md."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
CHART = DOCS / "images/drain.svg"

_DRAIN = re.compile(
    r"^## (\w+) \(`\w+`\)\n[^#]*?^\| Drain, sync tasks \| ([\d,]+) /s \| (\w+) ([\d,]+) /s", re.M
)
_WIDTH, _LEFT, _LONGEST_BAR = 640, 180, 390
_OURS, _THEIRS = "#2563eb", "#94a3b8"


def draw():
    stores = _DRAIN.findall((DOCS / "benchmarks.md").read_text())
    most = max(_number(rate) for _, ours, _, theirs in stores for rate in (ours, theirs))
    height, parts = 50 + 64 * len(stores), []
    for index, (store, ours, peer, theirs) in enumerate(stores):
        top = 48 + 64 * index
        parts.append(f'<text x="16" y="{top + 28}" font-weight="bold">{store}</text>')
        for y, name, rate, colour in (
            (top, "Jobyard", ours, _OURS),
            (top + 24, peer, theirs, _THEIRS),
        ):
            length = round(_LONGEST_BAR * _number(rate) / most)
            parts += [
                f'<text x="{_LEFT - 8}" y="{y + 15}" text-anchor="end">{name}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{length}" height="20" fill="{colour}"/>',
                f'<text x="{_LEFT + length + 6}" y="{y + 15}">{rate}</text>',
            ]
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1e293b">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="16" y="28" font-size="15">Empty jobs a second, drained by one worker</text>',
        *parts,
        "</svg>\n",
    ]
    return "\n".join(lines)


def _number(text):
    return int(text.replace(",", ""))


if __name__ == "__main__":
    CHART.write_text(draw())
