import hypothesis
import pytest
import torch

import support

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Every test starts in an empty folder, with no display, one thread and a fixed seed."""
    monkeypatch.chdir(tmp_path)
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    torch.set_flush_denormal(False)  # a trainer turns it on, and hypothesis refuses to draw floats under it
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_script_outlives_its_test():
    """Or one failure would leave a trainer to starve all later tests."""
    yield
    while support.STARTED:
        support.STARTED.pop().kill()
