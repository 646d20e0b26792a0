import contextlib

import emulator
import hypothesis
import pytest
import torch
from cases import instruction_set, reference_only

from modegan import build_info
from modegan.ops import dispatch, library

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("seeded"), max_examples=400
)
hypothesis.settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
PATHS = {
    "cpu": [*library.INSTRUCTION_SETS, "emulator", "reference"],
    "cuda": ["kernels", "reference"],
}


def pytest_configure(config):
    # Or the reference would pass the tests in a faulty kernel's place.
    config.addinivalue_line("filterwarnings", "error:.*failed its self-test")


def pytest_generate_tests(metafunc):
    """A test that uses `device` runs on each one here. With `path` too, on each path there."""
    if "path" in metafunc.fixturenames:
        pairs = [(device, path) for device in DEVICES for path in PATHS[device]]
        metafunc.parametrize("device, path", pairs, indirect=True)
    elif "device" in metafunc.fixturenames:
        metafunc.parametrize("device", DEVICES, indirect=True)


@pytest.fixture(autouse=True, scope="session")
def start_autograd():
    """If its first pass follows a torch.compile, autograd refuses to run in forked workers."""
    torch.ones((), requires_grad=True).backward()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def kernels_at_every_size(monkeypatch):
    """On a GPU, the small tensors of tests would otherwise go to PyTorch's own resize-conv."""
    monkeypatch.setattr(dispatch.OPS["resize_conv2d"], "faster_on_gpu", None)


@pytest.fixture
def device(request):
    """Makes the device the default one. On CUDA, convolutions are exact and repeatable."""
    info = build_info()
    assert info.cpu if request.param == "cpu" else info.cuda_archs, "the library is not built"
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with torch.device(request.param), exact:
        yield request.param


@pytest.fixture
def path(request, device):
    others = {
        "emulator": emulator.active,
        "reference": reference_only,
        "kernels": contextlib.nullcontext,
    }
    with others[request.param]() if request.param in others else instruction_set(request.param):
        yield request.param
