"""The README's bar chart: our time as a share of the faster peer's."""

from collections.abc import Mapping, Sequence

WIDTH, LEFT, RIGHT, TOP, ROW = 640, 100, 50, 58, 24
_STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.page{fill:#fff}"
    ".win{fill:#1a7f64}.loss{fill:#bc4c00}line{stroke:#59636e;stroke-dasharray:4 3}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}.page{fill:#0d1117}line{stroke:#9198a1}}"
)


def draw(ratios: Mapping[str, float], peers: Sequence[str]) -> str:
    against = peers[0] if len(peers) == 1 else "the fastest peer"
    title = f"llamayard's time over that of {against} (shorter is better)"
    unit = (WIDTH - LEFT - RIGHT) / max(1.0, *ratios.values())
    height, par = TOP + ROW * len(ratios) + 8, LEFT + unit
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        f'<rect class="page" width="{WIDTH}" height="{height}"/><text x="12" y="22">{title}</text>',
        f'<text x="{par:.0f}" y="{TOP - 12}" text-anchor="middle">peer</text>',
        f'<line x1="{par:.0f}" x2="{par:.0f}" y1="{TOP - 6}" y2="{height - 6}"/>',
    ]
    for row, (name, ratio) in enumerate(ratios.items()):
        y, kind = TOP + ROW * row, "win" if round(ratio, 2) <= 1 else "loss"
        label = f"{ratio:.2f}" if ratio >= 0.01 else f"{ratio:.3f}"
        parts.append(
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>'
            f'<rect class="{kind}" x="{LEFT}" y="{y}" width="{unit * ratio:.1f}" height="17" rx="2"/>'
            f'<text x="{WIDTH - 10}" y="{y + 13}" text-anchor="end">{label}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])
