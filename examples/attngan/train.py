"""Trains AttnGAN from your own clone of taoxugit/AttnGAN, or of its port davidstap/AttnGAN."""

import argparse
import multiprocessing
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from attngan import birds, shims
from common import training, upstream
from common.upstream import Lines, Variables

FUSE = "fusion = modegan.fuse(netG)"
DRAWS = """
zs = [noise, torch.randn_like(noise)]
(fake_imgs, _, mu, logvar), (others, *_) = modegan.take_draws(lambda z: netG(z, sent_emb, words_embs, mask), zs)
"""  # noqa: E501
LOSS = {
    "mode-seeking": "errG_total += {weight} * modegan.ModeSeekingLoss()([fake_imgs, others], zs)",
    "mmm": "errG_total += {weight} * mmm([fake_imgs, others], real=imgs)",
}
MODULE = "mmm = modegan.MMMLoss()"


def configure(args: argparse.Namespace, variables: Variables) -> None:
    settings = variables["cfg"]
    settings.TRAIN.NET_E = str(args.encoder or args.out / "text_encoder.pth")
    settings.TRAIN.BATCH_SIZE = args.batch_size or settings.TRAIN.BATCH_SIZE
    if multiprocessing.get_start_method() != "fork":
        settings.WORKERS = 0  # Workers that start afresh would import the files without the shims.


def main(argv: list[str] | None = None) -> Variables:
    layout = "the birds or coco folder that AttnGAN's README describes (default: captioned plaids)"
    parser = upstream.argument_parser(__doc__, 100, "runs/attngan", layout)
    parser.add_argument("--encoder", type=Path, metavar="FILE", help="DAMSM's text encoder")
    parser.add_argument("--batch-size", type=training.positive, help="default: the configuration's")
    parser.add_argument("--fuse", action=argparse.BooleanOptionalAction, default=True)
    args, options = parser.parse_known_args(argv)
    script = upstream.find_script(args.repo, "code/main.py")
    if args.data and not (args.data / "train" / "filenames.pickle").is_file():
        raise SystemExit(f"--data {args.data} has no train/filenames.pickle")
    if args.data and not args.encoder:
        raise SystemExit("--data needs --encoder, the DAMSM text encoder that was trained on it")
    if args.encoder and not args.encoder.is_file():
        raise SystemExit(f"--encoder {args.encoder} is not a file")
    if args.batch_size == 1:
        raise SystemExit("--batch-size must be 2 or more, got 1")
    data = args.data or birds.write_data(args.out / "birds")

    additions = [
        Lines(script.name, "", "before", "imsize", partial(configure, args)),
        Lines(script.name, "", "instead of", "output_dir", f"output_dir = {str(args.out)!r}"),
        Lines("trainer.py", "train", "after", "avg_p", upstream.stop_after(args.steps)),
    ]
    if not args.encoder:
        write = partial(birds.write_encoders, args.out / "text_encoder.pth")
        additions.append(Lines(script.name, "", "before", "algo", write))
    if args.fuse:
        additions.append(Lines("trainer.py", "train", "after", "netG", FUSE))
    if args.loss != "none":
        weight = upstream.weight(args)
        additions += [
            Lines("trainer.py", "train", "after", "netG", MODULE),
            Lines("trainer.py", "train", "instead of", "fake_imgs", DRAWS),
            Lines("trainer.py", "train", "after", "kl_loss", LOSS[args.loss].format(weight=weight)),
        ]
    gpu = upstream.gpu_index(args.device)
    arguments = ["--cfg", script.parent / "cfg" / "bird_attn2.yml", "--data_dir", data]
    arguments += ["--manualSeed", args.seed, "--gpu", -1 if gpu is None else gpu]
    with upstream.cuda_calls_on(args.device):
        variables = upstream.run(script, [*arguments, *options], additions, shims.modernize)
    if args.fuse:
        print(variables["fusion"])
    trainer = variables["self"]
    trainer.save_model(*map(variables.get, ("netG", "avg_param_G", "netsD", "epoch")))
    print(f"Generator loss {variables['errG_total']:.3f}. The weights are in {trainer.model_dir}")
    return variables


if __name__ == "__main__":
    main()
