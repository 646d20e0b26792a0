"""Tiny training scripts of our own, which take the real patches.

They have the names that the inserted lines use, and a line of `#PATCH` wherever a hunk goes. They
are as old-fashioned as the real ones: hard-coded CUDA, and idioms of Python 2.
"""

import re
import subprocess

TINY = """
import argparse, os, torch, torchvision
from torch import nn
from types import SimpleNamespace as Bag

def parser_with(*names, **defaults):
    parser = argparse.ArgumentParser()
    for name in names:
        parser.add_argument("--" + name)
    for name, value in defaults.items():
        parser.add_argument("--" + name, type=type(value), default=value)
    return parser

def painter():
    return nn.Sequential(nn.ConvTranspose2d(4, 4, 2), nn.ConvTranspose2d(4, 3, 4, 2, 1))

def descent(model):
    return torch.optim.SGD(model.parameters(), 0.01, 0.5)

class Saving(nn.Module):
    def save(self, path, *_):
        torch.save(self.state_dict(), path)
"""

PYTORCH_EXAMPLES = {
    "dcgan/main.py": """
#PATCH
parser = parser_with(nz=4, workers=0)
#PATCH
opt = parser.parse_known_args()[0]
#PATCH
netG, netD = painter(), nn.Linear(1, 1)
#PATCH
optimizerG, optimizerD = descent(netG), descent(netD)
#PATCH
for epoch in range(2):
#PATCH
    for size in (3, 1):
        real_cpu, noise = torch.randn(size, 3, 4, 4), torch.randn(size, 4, 1, 1)
        fake = netG(noise)
        errG = fake.mean()
#PATCH
        errG.backward()
        optimizerG.step()
#PATCH
"""
}

MSGAN = {
    "DCGAN-Mode-Seeking/options.py": """
#PATCH
class Options:
    def __init__(self):
        self.parser = parser_with(gpu=0, class_num=0, batch_size=6, nThreads=0)
#PATCH
""",
    "DCGAN-Mode-Seeking/train.py": """
from model import Model
from options import Options
#PATCH
def main():
    opts = Options().parser.parse_known_args()[0]
    dataset = torchvision.datasets.CIFAR10(None)
#PATCH
    model, ep0, total_it = Model(opts), 0, 0
#PATCH
    for ep in range(ep0, 1):
        for images, model.label in train_loader:
            model.real_image = images.cuda(0)[..., :4, :4]
            model.update_G()
#PATCH
main()
""",
    "DCGAN-Mode-Seeking/model.py": """
#PATCH
class Model(Saving):
    def __init__(self, opts):
        super().__init__()
        self.G = painter()
#PATCH
        self.gen_opt = self.dis_opt = descent(self.G.cuda(0))

    def test_forward(self, labels):
        return self.G(torch.randn(len(labels), 4, 1, 1))

    def update_G(self):
        self.z_random, self.z_random2 = torch.cuda.FloatTensor(2, 6, 4, 1, 1).normal_()
        self.fake_image1, self.fake_image2 = self.G(self.z_random), self.G(self.z_random2)
#PATCH
        (self.fake_image1.mean() + self.loss_lz).backward()
""",
}

ATTNGAN = {
    "code/main.py": """
from miscc.config import cfg
from trainer import Trainer
#PATCH
def parse():
    parser = parser_with(gpu=0)
#PATCH
    return parser.parse_known_args()[0]

if __name__ == "__main__":
    args, output_dir = parse(), None
    args.gpu_id = args.gpu
#PATCH
#PATCH
    algo = Trainer(output_dir)
#PATCH
    algo.train()
""",
    "code/miscc/config.py": """
#PATCH
class Settings(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__

cfg = Settings(WORKERS=0, TREE=Settings(BRANCH_NUM=1), GAN=Settings(Z_DIM=3))
cfg.TRAIN = Settings(MAX_EPOCH=1, SMOOTH=Settings())
cfg.TEXT = Settings(EMBEDDING_DIM=3, CAPTIONS_PER_IMAGE=1)

def cfg_from_file(path):
#PATCH
""",
    "code/model.py": """
from miscc.config import cfg
#PATCH
class RNN_ENCODER(nn.Module):
    init_hidden = int

    def __init__(self, words, nhidden):
        super().__init__()
        self.encoder = nn.Embedding(words, nhidden)

    def forward(self, captions, *_):
        return None, self.encoder(captions).mean(1)

def CNN_ENCODER(width):
    return nn.Conv2d(3, width, 1)

class Painter(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(3, 3, 3, padding=1))

    def forward(self, z, *_):
        own_noise = torch.randn_like(z)
        small = self.grow((z + own_noise)[..., None, None])
        return [small.tanh(), self.grow(small).tanh()], None, own_noise, None
""",
    "code/trainer.py": """
from model import Painter, RNN_ENCODER, cfg
#PATCH
class Trainer:
    def __init__(self, folder):
        torch.cuda.set_device(0)
        items = [([torch.rand(3, 4, 4)], torch.ones(2, 1).long(), 2, i % 2, "") for i in range(6)]
        self.model_dir, self.data_loader = folder, Bag(dataset=items)

    def save_model(self, netG, *_):
        torch.save(netG.state_dict(), self.model_dir + "/model.pth")

    def train(self):
        netG, netsD, text_encoder = Painter(), [], RNN_ENCODER(8, 3)
        text_encoder.load_state_dict(torch.load(cfg.TRAIN.NET_E))
#PATCH
        optimizerG, optimizersD, avg_param_G, start_epoch = descent(netG), [], [], 0
        sent_emb = words_embs = mask = None
#PATCH
        for epoch in range(start_epoch, 1):
            data_iter = iter([[torch.randn(2, 3, n, n) for n in (2, 4)]] * 3)
#PATCH
            for _ in range(3):
                imgs, noise = data_iter.next(), torch.randn(2, 3)
#PATCH
                fake_imgs, _, mu, _ = netG(noise, sent_emb, words_embs, mask)
                if self.options.loss != "none":  # Both draws had the generator's same own noise.
                    again = netG.grow((zs[1] + mu)[..., None, None])
                    torch.testing.assert_close(others[0], again.tanh())
                for errD in []:
#PATCH
                errG_total, kl_loss = fake_imgs[1].mean(), mu.sum()
#PATCH
                errG_total.backward()
#PATCH
#PATCH
""",
}

DRIT = {
    "src/options.py": """
#PATCH
class Options:
  def __init__(self):
    self.parser = parser_with("dataroot", gpu=0, input_dim_a=3, input_dim_b=3)
#PATCH
  def for_tests(self):
#PATCH
""",
    "src/dataset.py": """
class dataset_single(list):
  def __init__(self, opts, domain, colours):
    self.img = os.listdir(os.path.join(opts.dataroot, opts.phase + domain))
    self.extend(torch.rand(len(self.img), colours, 4, 4))
""",
    "src/train.py": """
from model import Model
from options import Options
#PATCH
def main():
  opts = Options().parser.parse_known_args()[0]
  model, ep0, total_it = Model(opts), 0, 0
#PATCH
  for ep in range(ep0, 1):
    for name in os.listdir(opts.dataroot + "/trainB"):
      if name:
        model.update_EG()
#PATCH
main()
""",
    "src/model.py": """
networks = Bag()
#PATCH
class Model(Saving):
  def __init__(self, opts):
    super().__init__()
    self.no_ms = False
#PATCH
    self.gen = painter().cuda(0)
#PATCH
    self.gen.forward_a = self.gen.forward_b = lambda c, z: self.gen(c + z)
    self.gen_opt = descent(self.gen)

  def test_forward(self, images):
    return images / 2

  def forward(self):
    self.real_A_encoded, self.real_B_encoded = torch.randn(2, 1, 3, 4, 4)
    self.z_content_a, self.z_content_b = torch.randn(2, 1, 4, 1, 1)
    self.z_random, self.z_random2 = torch.randn(2, 1, 4, 1, 1)
    self.fake_A_random = self.fake_B_random = self.gen(self.z_random)
    self.fake_A_random2 = self.fake_B_random2 = self.gen(self.z_random2)

  def update_EG(self):
    self.forward()
    self.fake_A_random.mean().backward(retain_graph=True)
    self.gen_opt.step()
#PATCH
#PATCH
    (self.fake_A_random.mean() + (0 if self.no_ms else loss_lz_AB + loss_lz_BA)).backward()
""",
}


def write(files, upstream, root):
    """Makes a git repository, whose one commit answers to the name of the upstream's.

    Blank lines move each `#PATCH` to its hunk's line. A file that is not in `files` is all blank.
    """
    texts = {name: "from tiny import *" + text for name, text in files.items()}
    for section in upstream.patch.read_text().split("\n+++ b/")[1:]:
        name, text = section.partition("\n")[0], ""
        places = [int(line) for line in re.findall(r"^@@ -(\d+)", section, re.MULTILINE)]
        *pieces, rest = texts.get(name, "#PATCH\n" * len(places)).split("#PATCH\n")
        for piece, place in zip(pieces, places, strict=True):
            text += piece
            assert text.count("\n") <= place, f"{name} is too long before line {place}"
            text += "\n" * (place - text.count("\n"))
        texts[name] = text + rest + "\n"
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / upstream.script).with_name("tiny.py").write_text(TINY)
    git = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in "init", "add .", "commit --no-gpg-sign -m all", f"branch {upstream.commits[0]}":
        subprocess.run([*git, *words.split()], check=True, capture_output=True)
    return root
