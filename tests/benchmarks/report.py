"""Results as the tables and the chart of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from tests.benchmarks.runtimes import OPENVINO, ORT, OURS

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
HEAD = (
    "| Work | serrano_py | Peer | Ratio | OpenVINO | Ratio | Share of the limit |\n"
    + "| --- " * 7
    + "|"
)
SERVICE_HEAD = "| Measure | serrano_py | Peer |\n" + "| --- " * 3 + "|"


def peer_of(result):
    return next(name for name in result.figures if name != OURS)


def figure(result, name):
    value = result.figures[name]
    digits = 0 if value >= 100 else 1 if value >= 3 else 2
    return f"{value:,.{digits}f} {result.unit}" + (
        "" if name in (OURS, ORT, OPENVINO) else f" ({name})"
    )


def row(result, with_ratios=True):
    ours, cells = result.figures[OURS], [result.what, figure(result, OURS)]
    if not with_ratios:
        return f"| {' | '.join([*cells, figure(result, peer_of(result))])} |"
    for name in (peer_of(result), OPENVINO):
        known = name in result.figures
        cells += [figure(result, name), f"{ours / result.figures[name]:.2f}"] if known else ["", ""]
    cells.append(f"{result.floor / ours:.0%} of {result.limit}" if result.floor else "")
    return f"| {' | '.join(cells)} |"


def replace_block(name, block):
    """Replace what stands between a pair of markers on the page."""
    marked, text = f"(<!-- {name} -->\n).*?(<!-- end -->)", PAGE.read_text(encoding="utf-8")
    text = re.sub(marked, lambda found: f"{found[1]}{block}\n{found[2]}", text, flags=re.S)
    PAGE.write_text(text, encoding="utf-8")


def chart(results):
    picture = Figure(figsize=(8, 1 + 0.5 * len(results)), layout="constrained")
    axes = picture.subplots()
    colours = {OURS: "#c0392b", ORT: "#7f8c8d", OPENVINO: "#bdc3c7", "PyTorch": "#34495e"}
    for name, colour in colours.items():
        ran = [(i, r) for i, r in enumerate(results) if name in r.figures]
        places = [index + 0.27 * (list(r.figures).index(name) - 1) for index, r in ran]
        axes.barh(
            places,
            [100 * r.floor / r.figures[name] for _, r in ran],
            0.25,
            color=colour,
            label=name,
        )
    axes.set_yticks(range(len(results)), [result.what for result in results])
    axes.set(xlim=(0, 100), xlabel="Share of the FMA peak (decoding: of memory bandwidth), %")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    picture.legend(loc="outside upper center", ncols=len(colours), frameon=False)
    return picture
