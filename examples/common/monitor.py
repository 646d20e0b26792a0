"""What a run leaves for people to read: sample grids, scores and curves."""

import json
from pathlib import Path
from statistics import fmean

import torch
from matplotlib.figure import Figure

from common import checkpoint, report
from common.data import to_float
from common.features import NAME, resnet18_64px
from common.loop import Loop
from modegan import metrics

SHOWN = ("fid", "coverage", "diversity", "ndb", "jsd")


class Monitor:
    def __init__(self, loop: Loop, out: Path, features: str, count: int) -> None:
        self.loop, self.out, self.count = loop, out, count
        (out / "grids").mkdir(parents=True, exist_ok=True)
        try:
            self.evaluator = metrics.Evaluator(
                resnet18_64px(loop.device) if features == NAME else features,
                value_range=(-1, 1),
                metrics=("fid", "prdc", "ndb", "diversity"),
                floor=False,
                pictures=0,
                sync_on_compute=False,
            ).to(loop.device)
        except OSError as error:
            raise SystemExit(error) from None
        data, random = loop.data, torch.Generator().manual_seed(0)
        for label, name in enumerate(data.classes):
            members = (data.labels == label).nonzero()[:, 0]
            chosen = members[torch.randperm(len(members), generator=random)[:count]]
            self._add(to_float(data.images[chosen]), True, name)
        self.path, self.protocol = out / "scores.json", {"features": features, "scored": count}
        rows = json.loads(self.path.read_bytes()) if self.path.exists() else []
        rows = [row for row in rows if row["step"] <= loop.gan.step]
        self.rows = [row for row in rows if self.protocol.items() <= row.items()]
        self.others = [row for row in rows if row not in self.rows]  # Kept, but not plotted.

    def update(self) -> None:
        gan, classes = self.loop.gan, self.loop.data.classes
        samples = gan.sample(range(len(classes)), self.count)
        grid = self.out / "grids" / f"{gan.step:06}.png"
        report.save_picture(grid, {f"step {gan.step}": samples})
        self.evaluator.reset_fake()
        for name, images in zip(classes, samples, strict=True):
            self._add(images, False, name)
        result = self.evaluator.compute()
        shown = {name: result["scores"][name] for name in SHOWN if name in result["scores"]}
        row = {"step": gan.step, **self.protocol, "scores": shown | gan.measure(samples)}
        row["classes"] = {name: result["classes"][name]["scores"] for name in result["classes"]}
        self.rows = [old for old in self.rows if old["step"] != gan.step] + [row]
        text = json.dumps(self.others + self.rows)
        checkpoint.write(self.path, lambda file: file.write(text.encode()))
        self._plot()

    def table(self) -> str:
        last = self.rows[-1]
        names = list(last["scores"])
        lines = [f"{'':12}" + "".join(f"{name:>13}" for name in names)]
        for title, scores in [*sorted(last["classes"].items()), ("all", last["scores"])]:
            cells = (f"{scores[name]:13.4g}" if name in scores else " " * 13 for name in names)
            lines.append(f"{title:12}" + "".join(cells))
        return "\n".join([*lines, f"\nGrids, curves and scores are in {self.out}"])

    def _add(self, images: torch.Tensor, real: bool, name: str) -> None:
        self.evaluator.update(images, real, [name] * len(images))

    def _plot(self) -> None:
        curves = {}
        for name, points in self.loop.curves.items():
            run = -(-len(points) // 200)  # Means of this many steps.
            chunks = [points[i : i + run] for i in range(0, len(points), run)]
            curves[f"loss: {name}"] = [tuple(map(fmean, zip(*c, strict=True))) for c in chunks]
        for name in self.rows[-1]["scores"]:
            curves[name] = [
                (r["step"], r["scores"][name]) for r in self.rows if name in r["scores"]
            ]
        rows = -(-len(curves) // 4)
        figure = Figure((12, 2.4 * rows), layout="constrained")
        for index, (title, points) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(rows, 4, index, title=title, xlabel="step")
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 50 else "")
        figure.savefig(self.out / "curves.png")
