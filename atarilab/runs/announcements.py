"""What a run says about its networks as it starts: the fast kernels in use, unread pixels, and a hopeless speed."""

import time
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from atarilab.errors import say
from atarilab.kernels import convolutions, dense, switch
from atarilab.learning import graphs, precision
from atarilab.learning.encoders import ImageEncoder
from atarilab.learning.rollout import Rollout
from atarilab.logs import progress
from atarilab.routes.tile_encoder import TileEncoder
from atarilab.system.contention import Contention

_WEEK = 7 * 86_400
_TIMED_ENVS = 32
_TOLERABLE_WAITING = 0.3


class Budgeted(Protocol):
    """A run."""

    @property
    def steps_left(self) -> int: ...


def _note(text: str) -> None:
    say(f"Note        {text}")


def _image_encoders(network: nn.Module) -> list[ImageEncoder]:
    return [module for module in network.modules() if isinstance(module, ImageEncoder)]


def _uses_graphs(networks: Mapping[str, nn.Module], cuda_graph: bool) -> bool:
    if any(isinstance(module, TileEncoder) for network in networks.values() for module in network.modules()):
        return False  # tiles are read on the CPU
    return cuda_graph and any(graphs.applies(weight.device) for net in networks.values() for weight in net.parameters())


def note_slow_bfloat16(networks: Mapping[str, nn.Module]) -> None:
    """For a run with --bf16."""
    on_cpu = all(weight.is_cpu for network in networks.values() for weight in network.parameters())
    if on_cpu and not precision.cpu_has_bfloat16():
        _note("this CPU has no fast bfloat16 kernels, so --bf16 makes the run several times slower. Drop it.")


def note_graphs_in_own_code(networks: Mapping[str, nn.Module], cuda_graph: bool) -> None:
    """An audit cannot see all that a user's code does in Python."""
    if _uses_graphs(networks, cuda_graph):
        _note(
            "acting and the loss are replayed as CUDA graphs, which run no Python. If yours count calls, print or use "
            "hooks, add --no-cuda-graph."
        )


def kernels(networks: Mapping[str, nn.Module], cuda_graph: bool = False) -> str:
    """Which fast kernels are on, and how much of each network they take over."""
    if not switch.enabled:
        return "plain torch (--no-fast-kernels)"
    on_cpu = {name: net for name, net in networks.items() if all(weight.is_cpu for weight in net.parameters())}
    shares = []
    for name, network in on_cpu.items():
        for encoder in _image_encoders(network)[:1]:
            fast = len(convolutions.known_prefix(encoder.layers)[0])
            every = sum(isinstance(module, nn.Conv2d) for module in encoder.modules())
            if fast:
                shares.append(f"{fast} of {every} in the {name}")
    used = [f"fast convolutions ({', '.join(shares)})"] if shares else []
    if any(isinstance(module, dense.Linear) for network in on_cpu.values() for module in network.modules()):
        used.append("oneDNN dense layers" if dense.use_onednn else "transposed dense layers")
    if _uses_graphs(networks, cuda_graph):
        used.append("CUDA graphs")
    return f"{' and '.join(used)}; --no-fast-kernels turns them off" if used else "plain torch"


def pads_frames(networks: Mapping[str, nn.Module]) -> bool:
    """Whether any encoder adds rows or columns to its frames."""
    return any(encoder.padding for network in networks.values() for encoder in _image_encoders(network))


def note_unread_pixels(networks: Mapping[str, nn.Module], can_pad: bool) -> None:
    """Names each network that is blind to the edge of its frames, or pads them so as not to be."""
    for name, network in networks.items():
        for tiles in [module for module in network.modules() if isinstance(module, TileEncoder)][:1]:
            _note(f"the {name} reads tiles: beyond 32 pixels from the player, it sees only the scene and the score.")
            if tiles.landmarks and tiles.landmarks.row_step > 1:
                _note(f"the {name} reads only even rows, like the agent that it comes from. A new route run reads all.")
        for encoder in _image_encoders(network)[:1]:
            _, height, width = encoder.shape
            rows, columns = encoder.extent
            if rows < height or columns < width:
                fix = "--pad-frames on would show it all" if can_pad else "Another --frame-size would show it all"
                read = f"only the top left {rows}x{columns} of its {height}x{width} frames"
                _note(f"the {name} network reads {read}. {fix}.")
            elif encoder.padding:
                _note(f"the {name} network pads its {height}x{width} frames to {rows}x{columns}, to read every pixel.")


def note_if_cores_are_shared(contention: Contention) -> bool:
    """Torch's threads meet after every operation, so each wait for a core holds up all of them. True if it was said."""
    threads = torch.get_num_threads()
    share = contention.share() if threads > 1 else 0.0
    if share > _TOLERABLE_WAITING:
        _note(
            f"other programs are using this machine's cores, and {threads} threads that wait for each other can be "
            f"many times slower than one. Stop this run, and resume it with --threads {threads // 2}."
        )
    return share > _TOLERABLE_WAITING


@torch.no_grad()
def warn_if_slow(
    run: Budgeted, policy: Callable[[Tensor, Tensor, Tensor], object], rollout: Rollout, epochs: int
) -> None:
    """Times one pass of a PPO policy, and says so if the run would take this CPU a week or more."""
    if rollout.device.type != "cpu" or rollout.ranks.rank:
        return
    like = rollout.obs.all[:1, :_TIMED_ENVS]
    obs = torch.randint(255, like.shape, generator=torch.Generator()).to(like.dtype)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        policy(obs, rollout.first_state[:_TIMED_ENVS], rollout.starts[:1, :_TIMED_ENVS])
        seconds.append((time.perf_counter() - start) / obs.shape[1])
    passes_per_step = 2 + 3.5 * epochs  # from profiles
    duration = run.steps_left / rollout.ranks.world_size * min(seconds) * passes_per_step
    if duration >= _WEEK:
        _note(
            f"this run would take weeks on this CPU (roughly {progress.format_duration(duration)}). "
            "For a first run without a GPU, use --config laptop."
        )
