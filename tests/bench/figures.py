"""Tables and plots, and the marked places in docs/performance.md where they stand."""

import re
import statistics
import sys

from jobs import ROOT

PAGE = ROOT / "docs/performance.md"
OURS, OTHERS = "#1f6fb4", "#9a9a9a"


def rotations(names, repeats):
    """Timings drift, so each repeat runs everything once, in an order that rotates."""
    names = list(names)
    for repeat in range(repeats):
        first = repeat % len(names)
        yield from names[first:] + names[:first]


def median_of(runs, field="ms_per_step"):
    return statistics.median(run[field] for run in runs)


def _ratios(runs, other_runs, field):
    return [a[field] / b[field] for a, b in zip(runs, other_runs)]


def ratio(runs, other_runs, field="ms_per_step"):
    """The median of the ratios within repeats."""
    return statistics.median(_ratios(runs, other_runs, field))


def ratio_spread(runs, other_runs, field="ms_per_step"):
    values = _ratios(runs, other_runs, field)
    middle = f"{statistics.median(values):.2f}x"
    return f"{middle} ({min(values):.2f}-{max(values):.2f})" if values[1:] else middle


def verdict(holds):
    return "met" if holds else "**missed**"


def number(value):
    """Three digits, and never an exponent."""
    digits = next((places for places in range(8) if abs(value) * 10**places >= 99.95), 0)
    return f"{value:,.{digits}f}"


def spread(runs, field="ms_per_step"):
    values = [run[field] for run in runs]
    middle = number(statistics.median(values))
    return f"{middle} ({number(min(values))}-{number(max(values))})" if values[1:] else middle


def peak_mib(runs, role):
    peaks = [run["peak_bytes"].get(role) for run in runs]
    return None if None in peaks else max(peaks) / 2**20


def table(heading, rows):
    rows = [["" if cell is None else str(cell) for cell in row] for row in [heading, *rows]]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def draw_bars(path, panels, unit):
    """`panels` is {title: {label: values}}. A bar is a median, and its whisker the range."""
    import matplotlib
    from matplotlib.figure import Figure

    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    height = 0.9 + 0.22 * max(map(len, panels.values()))
    figure = Figure(figsize=(4.8 * columns, height * rows), layout="constrained")
    for place, (title, bars) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        for row, (label, values) in enumerate(bars.items()):
            middle = statistics.median(values)
            whisker = [[middle - min(values)], [max(values) - middle]]
            axes.barh(row, middle, xerr=whisker, color=OURS if "pskv" in label else OTHERS)
            axes.annotate(f"  {number(middle)}", (max(values), row), va="center")
        axes.set_yticks(range(len(bars)), list(bars))
        axes.set(title=title, xlabel=unit, xlim=(0, 1.2 * max(map(max, bars.values()))))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pskv"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def rewrite_page(blocks):
    """Puts each of {name: text} between the page's marks <!-- name --> and <!-- end -->."""
    page = PAGE.read_text()
    for name, text in blocks.items():
        place = re.search(f"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
        if not place:
            sys.exit(f"{PAGE} has no mark <!-- {name} -->")
        compact = re.sub("-{4,}", "---", re.sub(" {2,}", " ", text))
        page = f"{page[: place.start(1)]}\n{compact}\n\n{page[place.end(1) :]}"
    PAGE.write_text(page)
