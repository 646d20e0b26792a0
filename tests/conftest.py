import hypothesis
import pytest
import torch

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
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[*library.INSTRUCTION_SETS, "reference"])
def path(request, monkeypatch):
    """Runs a test on each instruction set that the machine has, and on the reference."""
    before = build_info().cpu
    assert before, "the native library is not built"
    if request.param == "reference":
        monkeypatch.setattr(dispatch, "_native", lambda tensors: False)
        yield request.param
        return
    library.limit_instruction_set(request.param)
    try:
        if build_info().cpu != request.param:
            pytest.skip(f"this processor has no {request.param}")
        yield request.param
    finally:
        library.limit_instruction_set(before)
