"""Trains DRIT from your own clone of HsinYingLee/DRIT."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import stand_in, upstream
from common.upstream import Lines, Variables

MODULES = "self.mmm_a, self.mmm_b = modegan.MMMLoss(), modegan.MMMLoss()"
LOSS = {
    "none": "",
    "mode-seeking": """
seek, zs = modegan.ModeSeekingLoss(), [self.z_random, self.z_random2]
loss_lz_AB = {weight} * seek([self.fake_B_random, self.fake_B_random2], zs)
loss_lz_BA = {weight} * seek([self.fake_A_random, self.fake_A_random2], zs)
""",
    "mmm": """
zs = torch.cat([self.z_random, self.z_random2])
own_a = self.gen.forward_a(self.z_content_a.repeat(2, 1, 1, 1), zs).chunk(2)
own_b = self.gen.forward_b(self.z_content_b.repeat(2, 1, 1, 1), zs).chunk(2)
loss_lz_BA = {weight} * self.mmm_a(own_a, real=self.real_A_encoded)
loss_lz_AB = {weight} * self.mmm_b(own_b, real=self.real_B_encoded)
loss_z_L1_a = loss_z_L1_b = torch.zeros(())
""",
}
REPLACE = "print(modegan.replace_transposed(model.gen, mode={mode!r}))"

# update_EG steps its optimisers between two backward passes over one graph. PyTorch refuses that
# on any device, so the second pass gets a graph of its own.
SHIM = Lines("model.py", "update_EG", "before", "self.backward_G_alone", "self.forward()")


def write_stand_in(folder: Path) -> Path:
    for palette, number, image in stand_in.plaids(256):
        if palette in ("red", "blue"):
            domain = "trainA" if palette == "red" else "trainB"
            stand_in.save(image, folder / domain / f"{number}.png")
    return folder


def main(argv: list[str] | None = None) -> Variables:
    folders = "a folder with images in trainA and trainB (default: red and blue plaids)"
    parser = upstream.argument_parser(__doc__, 100, "runs/drit", folders)
    parser.add_argument("--replace", choices=["nearest", "bilinear"], help="replace_transposed")
    args, options = parser.parse_known_args(argv)
    script = upstream.find_script(args.repo, "src/train.py")
    root = args.data or write_stand_in(args.out / "plaids")
    for domain in (root / "trainA", root / "trainB"):
        if not domain.is_dir() or not any(domain.iterdir()):
            raise SystemExit(f"{domain} must be a folder of images")

    loss = LOSS[args.loss].format(weight=upstream.weight(args))
    additions = [
        SHIM,
        Lines("model.py", "__init__", "after", "self.disContent", MODULES),
        Lines("model.py", "backward_G_alone", "before", "loss_z_L1", loss),
        Lines(script.name, "main", "after", "model.update_EG", upstream.stop_after(args.steps)),
    ]
    if args.replace:
        replace = REPLACE.format(mode=args.replace)
        additions.append(Lines(script.name, "main", "after", "model", replace))
    arguments = ["--dataroot", root, "--result_dir", args.out, "--display_dir", args.out]
    arguments += ["--name", "drit", "--gpu", upstream.gpu_index(args.device) or 0]
    arguments += ["--no_ms"] if args.loss == "none" else []
    upstream.seed_all(args.seed)
    with upstream.cuda_calls_on(args.device):
        variables = upstream.run(script, [*arguments, *options], additions)
    model = variables["model"]
    model.save(args.out / "model.pth", variables["ep"], variables["total_it"] + 1)
    print(f"Generator loss {model.G_loss:.3f}. The weights are in {args.out / 'model.pth'}")
    return variables


if __name__ == "__main__":
    main()
