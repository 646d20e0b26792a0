"""Trains AttnGAN from your own clone of taoxugit/AttnGAN, or of its port davidstap/AttnGAN."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from attngan import birds
from common import data, per_input, retrofit, training, upstream
from common.per_input import DRAWS, INPUTS, REAL

HERE = Path(__file__).parent
ATTNGAN = upstream.Upstream(
    "code/main.py",
    ("0d000e652b40", "78f9e1d10e7b"),
    HERE / "attngan.patch",
    needs={name: name for name in ("easydict", "nltk", "pandas", "six", "torchvision")}
    | {"skimage": "scikit-image", "yaml": "pyyaml"},
    additions=(HERE / "shims.py",),
)


def configure(args: argparse.Namespace) -> Any:
    """Returns the repository's configuration with our options in it, also written to --out."""
    import yaml
    from miscc.config import cfg, cfg_from_file  # The patched copy's.

    cfg_from_file(args.cfg or args.repo / "code" / "cfg" / "bird_attn2.yml")
    cfg.TRAIN.NET_E = str(args.encoder or args.out / "text_encoder.pth")
    cfg.TRAIN.BATCH_SIZE = args.batch_size or cfg.TRAIN.BATCH_SIZE
    cfg.TRAIN.MAX_EPOCH = max(cfg.TRAIN.MAX_EPOCH, args.steps)
    cfg.TREE.BRANCH_NUM = args.stages or cfg.TREE.BRANCH_NUM
    if args.width:
        cfg.GAN.GF_DIM, cfg.GAN.DF_DIM = args.width, 2 * args.width
    if not args.encoder:
        cfg.TRAIN.SMOOTH.LAMBDA = 0.0  # The DAMSM loss means nothing with untrained encoders.
    plain = json.loads(json.dumps(cfg))  # YAML takes no subclass of dict.
    (args.out / "cfg.yml").write_text(yaml.safe_dump(plain))
    return cfg


def write_stand_ins(args: argparse.Namespace, cfg: Any) -> Path:
    size = 38 << cfg.TREE.BRANCH_NUM  # AttnGAN resizes to this before it crops.
    dataset = data.load(args.data, size) if args.data else data.plaids(32, copies=1)
    words = birds.write_data(dataset, args.out / "birds", cfg.TEXT.CAPTIONS_PER_IMAGE)
    if not args.encoder:
        birds.write_encoders(args.out / "text_encoder.pth", words, cfg.TEXT.EMBEDDING_DIM)
    return args.out / "birds"


def inputs_for(captions: Tensor, encoder: Any, noise: int) -> list[Tensor]:
    """The generator's four arguments, for rows of word indices that have one length."""
    count, length = captions.shape
    words, sentence = encoder(captions, torch.full([count], length), encoder.init_hidden(count))
    return [torch.randn(count, noise, device=captions.device), sentence, words, captions == 0]


@torch.no_grad()
def score(
    progress: retrofit.Progress, args: argparse.Namespace, extract: per_input.Extract, noise: int
) -> None:
    """An output is faithful if the real image that is nearest to it has its caption's class."""
    retrofit.seed_all(0)
    dataset, encoder = progress.objects["trainer"].data_loader.dataset, progress.objects["encoder"]
    items = [dataset[i] for i in torch.randperm(len(dataset))[:REAL].tolist()]
    scales, captions, lengths, labels, _ = torch.utils.data.default_collate(items)
    generator, outputs = progress.objects["netG"].eval(), []
    for caption, length in zip(captions[:INPUTS].to(args.device), lengths, strict=False):
        repeated = caption[:length, 0].repeat(DRAWS, 1)
        outputs.append(generator(*inputs_for(repeated, encoder, noise))[0][-1].cpu())
    real, fake = extract(scales[-1]), extract(torch.cat(outputs))
    wanted = labels[:INPUTS].repeat_interleave(DRAWS)
    faithfulness = per_input.class_accuracy(real, labels, fake, wanted)
    per_input.save_scores(args, progress.steps, real, fake, faithfulness)
    per_input.save_picture(args, scales[-1][:INPUTS], torch.cat(outputs))


def main(argv: list[str] | None = None) -> retrofit.Progress:
    layout = "AttnGAN's birds or coco, or images with a subfolder for each class (default: plaids)"
    parser = upstream.argument_parser(__doc__, 100, "runs/attngan", layout)
    parser.add_argument("--encoder", type=Path, metavar="FILE", help="DAMSM's text encoder")
    parser.add_argument("--cfg", type=Path, metavar="FILE", help="default: bird_attn2.yml")
    parser.add_argument("--batch-size", type=training.positive, help="default: the configuration's")
    parser.add_argument("--stages", type=int, choices=[1, 2, 3], help="for 64, 128 or 256 px")
    parser.add_argument("--fuse", action=argparse.BooleanOptionalAction, default=True)
    per_input.add_options(parser)
    args, others = parser.parse_known_args(argv)
    captioned = args.data and (args.data / "train" / "filenames.pickle").is_file()
    if captioned and not args.encoder:
        raise SystemExit("--data needs --encoder, the DAMSM text encoder that was trained on it")
    if args.data and args.encoder and not captioned:
        raise SystemExit(f"--data {args.data} has no train/filenames.pickle")
    for file in filter(None, (args.encoder, args.cfg)):
        if not file.is_file():
            raise SystemExit(f"{file} is not a file")
    if args.batch_size == 1:
        raise SystemExit("--batch-size must be 2 or more, got 1")
    script, gpu = ATTNGAN.patched_copy(args.repo, args.out), upstream.gpu_index(args.device)
    extract = args.features and per_input.extractor(args.features)
    cfg = configure(args)
    folder = args.data if captioned else write_stand_ins(args, cfg)

    own = ["--cfg", args.out / "cfg.yml", "--data_dir", folder, "--out", args.out]
    own += ["--manualSeed", args.seed, "--gpu", gpu, *([] if args.fuse else ["--no-fuse"])]
    progress = upstream.run(script, args, own, others)
    trainer, *weights = map(progress.objects.get, ("trainer", "netG", "average", "netsD"))
    trainer.save_model(*weights, progress.epoch)
    if extract:
        score(progress, args, extract, cfg.GAN.Z_DIM)
    if args.fuse:
        print(progress.objects["fusion"])
    print(f"The weights are in {trainer.model_dir}")
    return progress


if __name__ == "__main__":
    main()
