"""atarilab sweep --ray, on a one-node cluster that listens on the loopback address alone."""

import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from atarilab.sweeps import sharing
from atarilab.system import machine
from support import start_script, wait_until

# It has a trainer's outline and no torch, which would take seconds to load in each job. Its seed picks its fate.
SCRIPT = """
import os, pathlib, sys, time, tomllib
from atarilab.runs.config import RunConfig as Config
from atarilab.system import signals

def main(argv):
    settings, run = pathlib.Path(argv[1]).read_text(), pathlib.Path(argv[3])
    seed = tomllib.loads(settings)["seed"]
    if seed == 2:
        sys.exit("error: this seed fails")
    with signals.StopRequest() as stop:
        run.mkdir()
        (run / "gpus").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        while seed == 3 and not stop.received:
            time.sleep(0.05)
        if stop.received:
            (run / "saved").touch()
            return
    (run / "config.toml").write_text("total_steps = 5")
    (run / "metrics.jsonl").write_text('{"step": 5}')

if __name__ == "__main__":
    main(sys.argv[1:])
"""


@pytest.fixture
def cluster(monkeypatch):
    """The address of a Ray instance with one core."""
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray to the loopback
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    ray = pytest.importorskip("ray")
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was told to stay local"
    previous_handler = signal.getsignal(signal.SIGTERM)
    previous_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a shell's background
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short_path,  # for its sockets
        # Even with the dashboard and the statistics off, that process asks cloud providers' metadata servers.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        try:
            sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 * 2**20}
            yield ray.init("local", include_dashboard=False, _temp_dir=short_path, **sizes).address_info["gcs_address"]
        finally:
            ray.shutdown()
            signal.signal(signal.SIGTERM, previous_handler)
            signal.signal(signal.SIGINT, previous_interrupt)


@pytest.mark.slow
def test_jobs_on_ray_finish_fail_and_save_when_stopped_and_see_no_gpu(cluster):
    assert cluster.startswith("127.0.0.1:")
    Path("mine.py").write_text(SCRIPT)
    Path("s.toml").write_text('trainer = "mine.py"\n[grid]\nseed = [1, 2, 3, 4]')
    process = start_script("atarilab/__main__.py", "sweep", "s.toml", "--ray", cluster, "--jobs", "1")
    wait_until(lambda: Path("runs/s/seed=3/gpus").exists() or process.poll() is not None)
    process.send_signal(signal.SIGTERM)
    output = process.communicate(timeout=90)[0]
    assert "1 finished, 2 stopped, 1 failed" in output
    assert "seed=2: error: this seed fails" in output
    assert Path("runs/s/seed=3/saved").exists()
    assert [file.name for file in Path("runs/s").glob("*.done")] == ["seed=1.done"]
    assert Path("runs/s/seed=1/gpus").read_text() == "-1"


@pytest.mark.parametrize(("gpus", "share"), [(0.25, "0.25"), (2.0, "1.0")])
def test_a_job_keeps_to_the_part_of_a_gpu_that_it_reserved(gpus, share):
    assert sharing.on_ray(gpus) == {machine.GPU_SHARE: share}
