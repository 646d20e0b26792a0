"""Turns the benchmark's rows into speed-ups, a table and a chart."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from contests import OURS


@dataclass
class Result:
    """Our module in one layout. The best peer may be in either layout."""

    layout: str
    seconds: float
    over_eager: float
    over_best: float
    best: str
    of_limit: float | None
    of_memory: float | None


def results(row: dict) -> Iterator[Result]:
    medians = {key: quartiles[1] for key, quartiles in row["seconds"].items()}
    best = min((key for key in medians if not key.startswith(OURS)), key=medians.get)
    for key, seconds in medians.items():
        contender, layout = key.split(", ")
        if contender == OURS:
            ours, theirs = (row.get("bytes", {}).get(k) for k in (key, f"eager, {layout}"))
            yield Result(
                layout,
                seconds,
                medians[f"eager, {layout}"] / seconds,
                medians[best] / seconds,
                best,
                row.get("limit", 0) / seconds or None,
                ours / theirs if ours and theirs > 2**23 else None,  # Less is lost in page sizes.
            )


def lines(row: dict) -> str:
    return "\n".join(
        f"{row['op']:17}{row['name']:50}{r.layout:14}{r.seconds * 1e3:9.3f} ms"
        f"{r.over_eager:7.2f}x eager{r.over_best:6.2f}x {r.best:24}"
        + (f"{r.of_limit:5.0%} of limit" if r.of_limit else "")
        + (f"{r.of_memory:5.0%} of eager's memory" if r.of_memory else "")
        for r in results(row)
    )


def by_op(rows: list[dict]) -> dict[str, list[Result]]:
    """Tiny shapes time only the call, so they stand apart."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["op"] + ", tiny" * row["name"].startswith("tiny")] += results(row)
    return groups


def table(rows: list[dict]) -> str:
    """Geometric means, with the worst case in brackets."""

    def cell(values: list, form: str, worst: object = min) -> str:
        values = [value for value in values if value]
        return f"{form} ({form})".format(geometric_mean(values), worst(values)) if values else ""

    titles = "Against eager | Against the best peer | Of the limit | Memory"
    text = [f"\n| Op | {titles} |", "| --- " * 5 + "|"]
    for op, modules in by_op(rows).items():
        cells = [
            cell([r.over_eager for r in modules], "{:.2f}x"),
            cell([r.over_best for r in modules], "{:.2f}x"),
            cell([r.of_limit for r in modules], "{:.0%}"),
            cell([r.of_memory for r in modules], "{:.0%}", max),
        ]
        text.append(f"| {op} | {' | '.join(cells)} |")
    return "\n".join(text)


def chart(rows: list[dict], path: Path) -> None:
    """A dot for each shape and layout."""
    from matplotlib.figure import Figure

    groups = {op: group for op, group in by_op(rows).items() if "tiny" not in op}
    figure = Figure((9, 1 + 0.36 * len(groups)), layout="constrained")
    panels = {"over_eager": "Against eager PyTorch", "over_best": "Against the best peer"}
    for axes, (ratio, title) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        for op, group in reversed(groups.items()):
            values = [getattr(r, ratio) for r in group]
            axes.scatter(values, [op] * len(values), 18, "tab:blue", alpha=0.4, linewidths=0)
            axes.scatter(geometric_mean(values), op, 200, "black", "|")
        axes.axvline(1, color="grey", linewidth=1)
        axes.set(xscale="log", title=title, xlabel="times as fast; the bar is the geometric mean")
        axes.set_xticks([1, 2, 4, 8, 16, 32], ["1x", "2x", "4x", "8x", "16x", "32x"])
        axes.minorticks_off()
        axes.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=110)
