"""What a run leaves for people to read: sample grids, scores and curves."""

import json
from pathlib import Path
from statistics import fmean

import torch
from matplotlib.figure import Figure

from common import checkpoint, report
from common.data import Dataset, to_float
from common.features import NAME, resnet18_64px
from common.loop import Loop
from modegan import metrics

SHOWN = ("fid", "coverage", "diversity", "ndb", "jsd")


class Monitor:
    """Both sides have the training set's shares of the classes, as an unconditional model does."""

    def __init__(
        self, loop: Loop, held_out: Dataset | None, out: Path, features: str, count: int
    ) -> None:
        self.loop, self.out = loop, out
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
        data, random = held_out or loop.data, torch.Generator().manual_seed(0)
        sizes = loop.data.counts()
        scale = (data.counts()[: len(sizes)].clamp(max=count) / sizes).min()
        self.counts, self.real = (scale * sizes).round().long().clamp(min=2).tolist(), []
        for name, members, n in zip(data.classes, data.members(), self.counts, strict=False):
            chosen = members[torch.randperm(len(members), generator=random)[:n]]
            self.real.append(to_float(data.images[chosen]))
            self._add(self.real[-1], True, name)
        self.path = out / "scores.json"
        self.protocol = {"features": features, "scored": count, "held_out": bool(held_out)}
        rows = json.loads(self.path.read_bytes()) if self.path.exists() else []
        rows = [row for row in rows if row["step"] <= loop.gan.step]
        self.rows = [row for row in rows if self.protocol.items() <= row.items()]
        self.others = [row for row in rows if row not in self.rows]  # Kept, but not plotted.

    def update(self) -> None:
        gan, classes = self.loop.gan, self.loop.data.classes
        samples = gan.sample(range(len(classes)), max(self.counts))
        grid = self.out / "grids" / f"{gan.step:06}.png"
        report.save_picture(grid, {f"step {gan.step}": samples})
        samples = [x[:n] for x, n in zip(samples, self.counts, strict=True)]
        self.evaluator.reset_fake()
        for name, images in zip(classes, samples, strict=True):
            self._add(images, False, name)
        result = self.evaluator.compute()
        shown = {name: result["scores"][name] for name in SHOWN if name in result["scores"]}
        row = {"step": gan.step, **self.protocol, "scores": shown | gan.measure(samples)}
        row["real"] = gan.measure(self.real)
        row["classes"] = {name: result["classes"][name]["scores"] for name in result["classes"]}
        self.rows = [old for old in self.rows if old["step"] != gan.step] + [row]
        self._write()
        self._plot()

    def is_current(self) -> bool:
        return bool(self.rows) and self.rows[-1]["step"] == self.loop.gan.step

    def conclude(self, classes: dict[str, dict[str, float]]) -> None:
        """Adds scores of each class to the last row, and their means to its overall scores."""
        row = self.rows[-1]
        for name, scores in classes.items():
            row["classes"].setdefault(name, {}).update(scores)
            row["scores"] |= {key: fmean(each[key] for each in classes.values()) for key in scores}
        row["final"] = True
        self._write()

    def table(self) -> str:
        last = self.rows[-1]
        names = list(last["scores"])
        lines = [f"{'':16}" + "".join(f"{name:>13}" for name in names)]
        real = [("real", last["real"])] if last["real"] else []
        for title, scores in [*sorted(last["classes"].items()), ("all", last["scores"]), *real]:
            cells = (f"{scores[name]:13.4g}" if name in scores else " " * 13 for name in names)
            lines.append(f"{title:16}" + "".join(cells))
        return "\n".join([*lines, f"\nGrids, curves and scores are in {self.out}"])

    def _write(self) -> None:
        text = json.dumps(self.others + self.rows)
        checkpoint.write(self.path, lambda file: file.write(text.encode()))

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
