"""Every layer and loss under the PyTorch features and the frameworks that training code uses."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from networks import Gan, Layers, Mmm, Seeking, Wide, dcgan_init, diversity, example, penalties
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import modegan

STORED = Path(__file__).parents[1] / "stored" / "layers-0.1.pt"
FIRST_ORDER = [Layers, Wide, Seeking, Mmm]
BATCH = torch.export.Dim("batch", min=2)


def on(networks):
    return pytest.mark.parametrize("make", networks, ids=lambda make: make.__name__)


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def outcome(model, x, labels, call=None):
    """The output, and the gradients of the input and the parameters."""
    model.zero_grad()
    y = seeded(model if call is None else call, x := x.detach().requires_grad_(), labels)
    y.sin().sum().backward()
    return y, x.grad, [p.grad for p in model.parameters()]


def test_the_networks_hold_every_public_module():
    public = [getattr(modegan, name) for name in modegan.__all__]
    modules = {kind for kind in public if isinstance(kind, type) and issubclass(kind, nn.Module)}
    losses = {modegan.MMMLoss, modegan.ModeSeekingLoss}
    assert modules - losses <= set(map(type, Layers().modules()))


@pytest.mark.parametrize("make", [Layers, partial(Layers, bias=False), Wide, Seeking, Mmm])
def test_copies_after_a_forward_pass(make, device):
    model, inputs = make().apply(dcgan_init), example()
    outcome(model, *inputs)
    loaded = make()
    loaded.load_state_dict(model.state_dict())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert torch.equal(other.eval()(*inputs), model.eval()(*inputs))


def test_a_state_dict_of_version_0_1_still_loads():
    stored, model = torch.load(STORED, weights_only=True), Layers().double().eval()
    model.load_state_dict(stored["state_dict"])
    assert_close(model(stored["x"], stored["labels"]), stored["y"])


@on(FIRST_ORDER)
def test_meta_device(make, device):
    model, inputs = make(), example()
    with torch.device("meta"):
        empty = make()
        got = outcome(empty, *(x.to("meta") for x in inputs))
    want = outcome(model, *inputs)
    assert got[0].is_meta and (got[0].shape, got[1].shape) == (want[0].shape, want[1].shape)
    empty.to_empty(device=device).load_state_dict(model.state_dict())
    assert_close(outcome(empty, *inputs), want)


def test_initialising_after_the_meta_device():
    with torch.device("meta"):
        model = Layers()
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(99)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert all(tensor.abs().max() < 9 for tensor in model.state_dict().values())
    assert nn.utils.skip_init(modegan.EqualizedLinear, 16, 4, gain=1.0).scale == 0.25


@on([*FIRST_ORDER, Gan])
def test_inference_mode(make, device):
    model, inputs = make().eval(), example()
    with torch.no_grad():
        want = seeded(model, *inputs)
    with torch.inference_mode():
        assert_close(seeded(model, *(x.clone() for x in inputs)), want)


@on(FIRST_ORDER)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(make, reentrant, device):
    model, inputs = make(), example()
    recomputed = partial(checkpoint, model, use_reentrant=reentrant)
    assert_close(outcome(model, *inputs, recomputed), outcome(model, *inputs))


def test_penalties_of_a_checkpointed_critic(device):
    critic, inputs = Layers(), example()
    recomputed = partial(checkpoint, critic, use_reentrant=False)
    assert_close(
        *(outcome(critic, *inputs, partial(penalties, call)) for call in (recomputed, critic))
    )


@on(FIRST_ORDER)
def test_one_compiled_graph_serves_other_batch_sizes(make, device):
    torch.compiler.reset()
    model = make().double() if make is Layers else make()  # Winograd's route needs float32.
    whole = make is not Seeking  # take_draws reads the generators of Python and NumPy.
    compiled = torch.compile(model, fullgraph=whole, dynamic=True, backend="aot_eager")
    most = 11 if make is Mmm else 13  # With more samples than features, MMM takes another route.
    for n, stance in (7, "default"), (6, "fail_on_recompile"), (most, "fail_on_recompile"):
        x, labels = example(n)
        x = x.double() if make is Layers else x
        with torch.compiler.set_stance(stance):
            got = outcome(model, x, labels, compiled)
        assert_close(got, outcome(model, x, labels))


def test_penalties_inside_a_compiled_step(device):
    torch.compiler.reset()
    critic = nn.Sequential(modegan.EqualizedConv2d(3, 4, 1), modegan.PixelNorm()).double()

    def step(real, labels):
        scores = torch.compiler.disable(critic)(real)
        penalty = modegan.gradient_penalty(critic, real, -real) + modegan.r1_penalty(scores, real)
        return penalty + critic(real).mean()

    compiled = torch.compile(step, dynamic=True, backend="aot_eager")
    for n in 7, 6:
        x = example(n)[0].double()
        assert_close(outcome(critic, x, None, compiled), outcome(critic, x, None, step))


@on(FIRST_ORDER)
def test_export_with_any_batch_size(make, device):
    model = make().eval()
    program = torch.export.export(model, example(), dynamic_shapes=[{0: BATCH}] * 2)
    assert "torch.ops.modegan" not in program.graph_module.code
    for n in 2, 5, 31:
        inputs = example(n)
        assert_close(program.module()(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


@on([make for make in FIRST_ORDER if make is not Mmm])
def test_onnx_with_any_batch_size(make, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")  # It has no build for Python 3.15 yet.
    model, file = make().eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, example(), file, dynamic_shapes=[{0: BATCH}] * 2, verbose=False)
    session = onnxruntime.InferenceSession(file)
    for n in 2, 5, 31:
        x, labels = example(n)
        (got,) = session.run(None, {"x": x.numpy(), "labels": labels.numpy()})
        assert_close(torch.tensor(got), model(x, labels), rtol=1e-4, atol=1e-4)


def test_exporting_a_penalty_says_why_it_cannot():
    with pytest.raises(RuntimeError, match="penalty cannot be exported"):
        torch.export.export(Penalty(), example())


class Penalty(nn.Module):
    def forward(self, x, labels):
        return modegan.gradient_penalty(torch.tanh, x, -x)


def gan_step(gan, generator, critic, real, labels):
    diversity(gan, generator, real, labels).backward()
    penalties(critic, real, labels).backward()


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    gan, shards = Gan().double(), [example(5), example(7)]
    shards = [(x.double(), labels) for x, labels in shards]
    gan.mmm.eval()  # Its memory would make the steps differ.
    alone = copy.deepcopy(gan)
    # Older versions cannot run any batch norm twice before a backward pass while they broadcast.
    options = {} if torch.__version__ >= "2.13" else {"broadcast_buffers": False}
    wrapped = [DistributedDataParallel(part, **options) for part in (gan.generator, gan.critic)]
    for _ in range(2):  # A parameter that got no gradient is reported in the second step.
        gan.zero_grad()
        seeded(gan_step, gan, *wrapped, *shards[rank])
    for shard in shards:
        seeded(gan_step, alone, alone.generator, alone.critic, *shard)
    assert_close([p.grad for p in gan.parameters()], [p.grad / 2 for p in alone.parameters()])
    dist.destroy_process_group()


def test_ddp_averages_the_ranks_own_gradients(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_trains_and_validates_as_a_plain_loop_does(precision):
    import pytorch_lightning as lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gan = seeded(Gan)

        def training_step(self, batch, _):
            return seeded(self.gan, *batch)

        def validation_step(self, batch, _):
            self.log("loss", seeded(self.gan, *batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    x, labels = example(20)
    data = torch.utils.data.TensorDataset(x, labels)
    sampler = modegan.ClassGroupedSampler(labels, 8, generator=torch.Generator())
    batches = list(torch.utils.data.DataLoader(data, batch_sampler=sampler))
    sampler.generator = torch.Generator()
    trained, plain = Module(), Module()
    quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False)
    trainer = lightning.Trainer(accelerator="cpu", precision=precision, max_epochs=1, **quiet)
    trainer.fit(trained, torch.utils.data.DataLoader(data, batch_sampler=sampler))
    (logged,) = trainer.validate(trained, torch.utils.data.DataLoader(data, 20), verbose=False)

    optimizer = plain.configure_optimizers()
    autocast = partial(torch.autocast, "cpu", enabled=precision != "32-true", cache_enabled=False)
    for batch in batches:
        optimizer.zero_grad()
        with autocast():
            loss = plain.training_step(batch, None)
        loss.backward()
        optimizer.step()
    assert_close(trained.state_dict(), plain.state_dict())
    with torch.no_grad(), autocast():
        assert logged["loss"] == pytest.approx(seeded(plain.gan.eval(), x, labels).item())
