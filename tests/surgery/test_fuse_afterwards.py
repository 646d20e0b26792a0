"""What can still be done with a fused model: copying, pickling, compiling and changing it."""

import copy
import io
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from fusing import (
    STORED,
    UP,
    Block,
    assert_same,
    calls,
    checked_fuse,
    conv,
    define,
    images,
    results,
    up,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.jit._trace import trace  # Public in torch 2.11, and no longer in 2.16.
from torch.nn.utils import parametrizations
from torch.overrides import has_torch_function
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from modegan import EqualizedConv2d, PixelNorm, fuse, replace_transposed


def generator():
    """Four upsamplings and a LeakyReLU, to be fused in each way that there is."""
    shared = define("return self.bare(self.pad(self.up(x).contiguous()))")
    equalized = EqualizedConv2d(2, 2, 3, padding=1)
    layers = up(), conv(padding_mode="reflect"), nn.LeakyReLU(0.2, inplace=True), PixelNorm()
    return nn.Sequential(
        Block(), nn.AvgPool2d(2), shared, nn.AvgPool2d(2), *layers, up(), equalized
    )


def test_a_parametrization_can_be_removed_afterwards():
    layers = conv(), EqualizedConv2d(2, 2, 3, padding=1)
    model, twin = (
        nn.Sequential(
            *(m for c in copy.deepcopy(layers) for m in (up(), parametrizations.weight_norm(c)))
        )
        for _ in range(2)
    )
    assert len(checked_fuse(model, twin)[0].changed) == 2
    for layer in *model[1::2], *twin[1::2]:
        nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert_same(model, twin)


def test_layers_keep_their_class_and_their_meaning():
    model, x = nn.Sequential(up(), conv()), torch.randn(1, 2, 4, 4)
    fuse(model)
    assert [type(m) for m in model.modules()] == [nn.Sequential, nn.Upsample, nn.Conv2d]
    assert model[0](x).shape == (1, 2, 8, 8) and model[1](x).shape == x.shape


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("again", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_a_fused_model_copies_and_pickles(again):
    report, twin = checked_fuse(model := generator())
    assert len(report.changed) == 5
    assert_same(other := again(model), twin)
    assert calls(other)["resize_conv2d"] == 4


def test_new_hooks_do_not_displace_unpickled_ones(monkeypatch):
    monkeypatch.setattr(RemovableHandle, "next_id", 0)
    fuse(model := Block().double())
    RemovableHandle.next_id = 0  # As in a new process.
    model = saved_and_loaded(model)
    model.register_forward_pre_hook(lambda *_: None), model.register_forward_hook(lambda *_: None)
    assert calls(model)["resize_conv2d"] == 1 and not has_torch_function([images()])


def compiled(function, **options):
    """Returns the compiled function, and a list that collects the operators of its graphs."""
    operators = []

    def keep(graph, _):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return graph.forward

    torch.compiler.reset()
    return torch.compile(function, backend=aot_autograd(fw_compiler=keep), **options), operators


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
@pytest.mark.parametrize(
    "call",
    [lambda m, x: m(x), lambda m, x: checkpoint(m, x, use_reentrant=False)],
    ids=["", "ckpt"],
)
def test_pairs_are_fused_in_one_compiled_graph(call):
    _, twin = checked_fuse(model := generator())
    fast, operators = compiled(call, fullgraph=True)
    torch.testing.assert_close(results(model, call=fast, order=1), results(twin, order=1))
    assert operators.count("modegan.resize_conv2d_backward.default") == 4
    unfused = "convolution", "upsample", "index", "leaky", "pad"
    assert not [name for name in operators if any(word in name for word in unfused)]


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_compiled_convolutions_that_pad_their_own_input():
    options = [
        {"size": 3, "padding": "same"},
        {"size": 2, "padding": "same"},
        {"size": 3, "padding": "same", "dilation": 2},
        {"size": 3, "padding": 2},
    ]
    layers = (m for each in options for m in (up(), conv(**each, padding_mode="reflect")))
    _, twin = checked_fuse(model := nn.Sequential(*layers), order=0)
    fast, operators = compiled(model, fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(results(fast, order=0), results(twin, order=0))
    assert operators.count("modegan.resize_conv2d.default") == 1


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_compiled_pairs_see_writes_hooks_and_graph_breaks():
    body = f"""\
u, v, w, z = {UP}, {UP}, {UP}, {UP}
u.data.mul_(2)
y = self.a(u) + self.a(v) + self.a(w)
v.register_hook(lambda grad: 2 * grad)
h = x + 1
h.data = h.data * 2  # Dynamo breaks the graph here.
z.data.mul_(2)
return y + self.b(z) + self.b({UP})"""
    _, twin = checked_fuse(model := define(body), order=1)
    fast, operators = compiled(model)
    torch.testing.assert_close(results(fast, order=1), results(twin, order=1))
    assert operators.count("modegan.resize_conv2d.default") >= 2  # Torch 2.11 does not fuse v.


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "export",
    [
        lambda model, x: torch.export.export(model, (x,), strict=False).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        trace,
    ],
)
def test_an_exported_graph_needs_no_modegan(export):
    _, twin = checked_fuse(model := generator(), order=0)
    x = images().detach()
    exported = export(model, x)
    torch.testing.assert_close(exported(x), twin(x))
    assert "resize_conv2d" not in str(exported.graph)


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: torch.func.vmap(torch.func.grad(lambda x: model(x).sin().sum()))(x[None]),
        lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
        lambda model, x: torch.func.vmap(lambda scale: scale * model(x))(x[0, 0, 0]),
        dual,
        lambda model, x: model(x.contiguous(memory_format=torch.channels_last)),
    ],
)
def test_transforms(call):
    last = define("return self.norm(self.act(self.bare(self.pad(self.up(x)))))")
    model = nn.Sequential(Block(), nn.AvgPool2d(2), up(), conv(), last)
    model.append(define(f"u = {UP}\nu += 1\nreturn self.a(u)"))
    checked_fuse(model, call=call, order=1)


def test_a_reentrant_checkpoint_and_offloading():
    _, twin = checked_fuse(model := generator())
    x = images()
    for m in model, twin:
        with torch.autograd.graph.save_on_cpu():
            checkpoint(m, x, use_reentrant=True).sin().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


@pytest.mark.parametrize("keep", ["", "self.kept = "])
def test_autocast(keep):
    twin = define(f"{keep}u = {UP}\nreturn self.a(u) + self.main(x)")
    report, x, found = fuse(model := copy.deepcopy(twin)), torch.randn(2, 2, 4, 3), []
    for m in model, twin:
        with torch.autocast("cpu"):
            y = m(x.requires_grad_())
        found.append([y, *torch.autograd.grad(y.sum(), [x, m.a.weight])])
    assert len(report.changed) == 2
    for got, want in zip(*found, strict=True):  # bfloat16 has 8 bits.
        assert got.dtype == want.dtype and (got - want).norm() < 2**-6 * want.norm()


def test_threads():
    _, twin = checked_fuse(model := generator())
    inputs = [images() for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(model, inputs)), list(map(twin, inputs)))


def test_distributed_data_parallel(tmp_path):
    _, twin = checked_fuse(model := nn.Sequential(Block(), up(), conv()))
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        x, parallel = images(), nn.parallel.DistributedDataParallel(model)
        for m in (parallel, twin) * 2:
            m(x).sin().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


def test_the_mode_ends_with_the_call():
    fuse(model := define("if self.flag:\n    raise self.flag\nreturn self.main(x)").double())
    x, model.flag = images(), ValueError
    with pytest.raises(ValueError):
        model(x)
    assert not has_torch_function([x])
    model.flag = KeyboardInterrupt  # PyTorch runs no hook after this one, so it takes another call.
    with pytest.raises(KeyboardInterrupt):
        model(x)
    model.flag = None
    model(x)
    assert not has_torch_function([x])


def test_nothing_is_kept_alive():
    model = define(f"u = {UP}\nself.seen = self.watch(u)\nreturn self.a(u)").double()
    model.watch = weakref.ref
    report = fuse(model)
    y, alive = model(images()), weakref.ref(model)
    assert report.changed and y.requires_grad and model.seen() is None
    del model
    assert alive() is None


@pytest.mark.parametrize(
    "change, args",
    [
        (lambda block: setattr(block, "scale", 3), ()),
        (lambda block: setattr(block, "convolve", False), ()),
        (lambda block: setattr(block, "conv", nn.Tanh()), ()),
        (lambda block: None, ((5, 7),)),
    ],
)
def test_settings_may_change(change, args):
    _, twin = checked_fuse(model := Block())
    change(model), change(twin)
    assert_same(model, twin, *args)


def test_a_model_that_has_grown_is_still_fused():
    _, twin = checked_fuse(model := nn.Sequential(Block()))
    grown = nn.Sequential(up(), conv()).double()
    model.append(grown), twin.append(copy.deepcopy(grown))
    assert_same(model, twin)
    assert calls(model)["resize_conv2d"] == 2


def test_transposed_layers_can_be_replaced_afterwards():
    fuse(model := nn.Sequential(nn.ConvTranspose2d(2, 2, 4, 2, 1), up(), conv()).double())
    assert replace_transposed(model).changed and calls(model)["resize_conv2d"] == 2


def test_a_model_that_version_0_2_pickled_still_opens():
    """It has had both kinds of surgery, with `plain_convs`. Its results were stored with it."""
    define(STORED, "stored_model")
    path = Path(__file__).parents[1] / "stored/surgery-0.2.pt"
    model, stored = torch.load(path, weights_only=False)
    for m in model, saved_and_loaded(model):
        torch.testing.assert_close(results(m), stored)
        assert not calls(m)["convolution"] and len(m.report.changed) == 9
