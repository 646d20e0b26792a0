"""Tiny training scripts that have the file and variable names which the examples hook into.

They are as old-fashioned as the real ones: hard-coded CUDA, and idioms of Python 2.
"""

PRELUDE = """
import argparse, torch
from torch import nn

def options(*names):
    parser = argparse.ArgumentParser()
    for name in names:
        parser.add_argument(name)
    return parser.parse_known_args()[0]

def painter():
    return nn.Sequential(nn.ConvTranspose2d(4, 4, 2), nn.ConvTranspose2d(4, 3, 4, 2, 1))
"""

PYTORCH_EXAMPLES = {
    "dcgan/main.py": """
nz, device, netG, netD = 4, "cpu", painter(), nn.Identity()
optimizerG = torch.optim.SGD(netG.parameters(), 0.1)
for size in (3, 1, 3):
    real_cpu, noise = 9 * torch.randn(size, 3, 4, 4), torch.randn(size, nz, 1, 1)
    fake = netG(noise)
    errG = fake.mean()
    errG.backward()
    optimizerG.step()
"""
}

MSGAN = {
    "DCGAN-Mode-Seeking/train.py": """
from model import Model

def main():
    model, ep = Model(), 0
    loader = torch.utils.data.DataLoader(None, batch_size=6, shuffle=True)
    for total_it, (images, model.label) in enumerate(loader):
        model.real_image = 9 * images.cuda(0)[..., :4, :4]
        model.update_G()

if __name__ == "__main__":
    main()
""",
    "DCGAN-Mode-Seeking/model.py": """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.G = painter().cuda(0)

    def update_G(self):
        self.z_random, self.z_random2 = torch.cuda.FloatTensor(2, 6, 4, 1, 1).normal_()
        self.fake_image1, self.fake_image2 = self.G(self.z_random), self.G(self.z_random2)
        self.loss_lz = None
        (self.fake_image1.mean() + self.loss_lz).backward()

    def test_forward(self, labels):
        return self.G(torch.randn(len(labels), 4, 1, 1))

    def save(self, path, *_):
        torch.save(self.state_dict(), path)
""",
}

ATTNGAN = {
    "code/main.py": """
from types import SimpleNamespace as Bag
from trainer import Trainer

cfg = Bag(TRAIN=Bag(BATCH_SIZE=2), TEXT=Bag(EMBEDDING_DIM=2))
output_dir = None
imsize = 4
dataset = Bag(n_words=5)
algo = Trainer(output_dir, cfg)
algo.train()
""",
    "code/model.py": """
def RNN_ENCODER(words, nhidden):
    return nn.Embedding(words, nhidden)

def CNN_ENCODER(width):
    return nn.Conv2d(3, width, 1)

class Painter(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(3, 3, 3, padding=1))

    def forward(self, z, *_):
        own_noise = torch.randn_like(z)
        small = self.grow(z + own_noise)
        return [small, self.grow(small)], None, own_noise, None
""",
    "code/trainer.py": """
from model import Painter

class Trainer:
    def __init__(self, folder, cfg):
        torch.cuda.set_device(0)
        self.model_dir, self.encoder = folder, torch.load(cfg.TRAIN.NET_E)

    def train(self):
        netG, sent_emb, words_embs, mask = Painter(), None, None, None
        batches = iter([[9 * torch.randn(2, 3, n, n) for n in (2, 4)]] * 3)
        for _ in xrange(3):
            imgs, noise = batches.next(), torch.randn(2, 3, 1, 1)
            fake_imgs, _, mu, logvar = netG(noise, sent_emb, words_embs, mask)
            errG_total = fake_imgs[1].masked_fill(torch.ByteTensor([0]), 0).mean()
            kl_loss = mu.sum().data[0]
            errG_total.backward()
            for p, avg_p in []:
                pass

    def save_model(self, netG, *_):
        torch.save(netG.state_dict(), self.model_dir + "/model.pth")
""",
}

DRIT = {
    "src/train.py": """
import os, sys
from model import Model

def main():
    root, ep = options("--dataroot").dataroot, 0
    model = Model("--no_ms" not in sys.argv)
    for total_it, _ in enumerate(os.listdir(root + "/trainB")):
        model.update_EG()

main()
""",
    "src/model.py": """
class Model(nn.Module):
    def __init__(self, twice):
        super().__init__()
        self.disContent = None
        self.gen, self.twice = painter().cuda(0), twice
        self.gen.forward_a = self.gen.forward_b = lambda c, z: self.gen(c + z)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.01)

    def forward(self):
        self.real_A_encoded, self.real_B_encoded = 9 * torch.randn(2, 1, 3, 4, 4)
        self.z_content_a, self.z_content_b = torch.randn(2, 1, 4, 1, 1)
        self.z_random, self.z_random2 = torch.randn(2, 1, 4, 1, 1)
        self.fake_A_random = self.fake_B_random = self.gen(self.z_random)
        self.fake_A_random2 = self.fake_B_random2 = self.gen(self.z_random2)

    def update_EG(self):
        self.forward()
        self.fake_A_random.mean().backward(retain_graph=True)
        self.optimizer.step()
        self.backward_G_alone()

    def backward_G_alone(self):
        loss_z_L1 = self.fake_A_random.mean() + (loss_lz_AB + loss_lz_BA if self.twice else 0)
        loss_z_L1.backward()
        self.G_loss = loss_z_L1.item()

    def save(self, path, *_):
        torch.save(self.state_dict(), path)
""",
}


def write(files, root):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(PRELUDE + text)
    return root
