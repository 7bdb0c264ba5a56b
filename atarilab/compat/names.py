"""The names of release 0.1.0 that have changed, and what each is now. From GLOBALS on, the modules are today's."""

PACKAGES = {"atarilab.worlds"}
"""These held modules only."""

MODULES = {
    **{
        f"atarilab.worlds.{name}": f"atarilab.environments.{name}"
        for name in ("adapter", "chain", "conversion", "games", "maze", "rooms", "shard", "shrinking")
    },
    **{
        f"atarilab.analysis.{name}": f"atarilab.playing.{name}"
        for name in ("evaluation", "maze_maps", "panel", "players", "video", "window")
    },
    "atarilab.analysis.pyramid": "atarilab.logs.pyramid",
    "atarilab.learning.dense": "atarilab.kernels.dense",
    "atarilab.learning.patches": "atarilab.kernels.patches",
    "atarilab.routes.sights": "atarilab.routes.cell_features",
    "atarilab.runs.atlas": "atarilab.logs.visits",
    "atarilab.runs.files": "atarilab.storage.files",
    "atarilab.runs.flags": "atarilab.runs.command_line",
    "atarilab.runs.machine": "atarilab.system.machine",
    "atarilab.runs.memory": "atarilab.learning.memory",
    "atarilab.runs.metrics": "atarilab.logs.writer",
    "atarilab.runs.plain": "atarilab.storage.plain",
    "atarilab.runs.progress": "atarilab.logs.progress",
    "atarilab.runs.settings": "atarilab.config.settings",
    "atarilab.runs.signals": "atarilab.system.signals",
    "atarilab.runs.store": "atarilab.storage.store",
    "atarilab.runs.team": "atarilab.learning.workers",
    "atarilab.worlds.pool": "atarilab.environments.vector",
    "atarilab.worlds.processes": "atarilab.system.processes",
}

_ENCODERS = "atarilab.compat.released_encoders"
_SCRIPTS = "atarilab.compat.released_scripts"

GLOBALS = {
    "atarilab.environments.vector": {"Pool": "VectorEnv"},
    "atarilab.exploration.catalogue": {"blueprint": "init_kwargs"},
    "atarilab.exploration.selection": {"sample": "atarilab.learning.distributions:sample"},
    "atarilab.learning.encoders": {
        name: f"{_ENCODERS}:{name}" for name in ("CONVOLUTIONS", "ConvEncoder", "ImpalaEncoder", "build", "fitting")
    },
    "atarilab.learning.normalisers": {"Whitener": "ObsNormaliser"},
    "atarilab.learning.ranks": {"SharedPool": "GatheredVectorEnv"},
    "atarilab.learning.workers": {"Link": "WorkerLink", "Team": "WorkerGroup"},
    "atarilab.logs.visits": {"Atlas": "VisitMap"},
    "atarilab.logs.writer": {
        "Means": "atarilab.learning.means:Means",
        "SCORE_WINDOW": "atarilab.logs.scoreboard:SCORE_WINDOW",
        "Scoreboard": "atarilab.logs.scoreboard:Scoreboard",
    },
    "atarilab.routes.cell_features": {"Sight": "CellFeatures"},
    "atarilab.routes.scout": {"Trip": "Trajectory"},
    "atarilab.runs.command_line": {"T": "atarilab.config.flags:T", "parse": "atarilab.config.flags:parse"},
    "atarilab.runs.config": {
        name: f"atarilab.config.presets:{name}"
        for name in ("find_preset", "normalise_keys", "read_preset", "read_toml")
    },
    "train_a3c": {name: f"atarilab.learning.footprints:{name}" for name in ("WORKER_BYTES", "WORKER_GPU_BYTES")},
    "train_dqn": {"evaluate": f"{_SCRIPTS}:evaluate_dqn"},
    "train_rnd": {name: f"{_SCRIPTS}:{name}" for name in ("expected_memory", "warm_up", "warn_if_slow")},
    "train_route": {"evaluate": f"{_SCRIPTS}:evaluate_route"},
}
"""A module's old names. Each is now another name in the module, or module:name."""

_FIGURES = {"figures": "metrics"}
_TAKE_FIGURES = {"take_figures": "pop_metrics"}
_WHITENER = {"whitener": "obs_normaliser"}
_POOL = {"pool": "vector_env"}
_ATLAS = {"atlas": "visit_map"}
_BLUEPRINT = {"blueprint": "init_kwargs"}
_BLUEPRINTS = {"blueprints": "init_kwargs"}
_SIGHT = {"sight": "features"}
_TRIPS = {"trips": "trajectories"}
_STATES = {"now": "state", "next": "next_state"}
_RANKS = {"index": "rank", "count": "world_size"}

MEMBERS = {
    "atarilab.analysis.findings": {"Case": _ATLAS},
    "atarilab.exploration.bonus": {"Bonus": _FIGURES | _WHITENER, "Transitions": _STATES},
    "atarilab.exploration.off_policy": {"ReplayBonus": _TAKE_FIGURES},
    "atarilab.learning.ranks": {
        "Ranks": {
            "add_up": "all_reduce",
            "add_up_figures": "all_reduce_metrics",
            "add_up_gradients": "all_reduce_gradients",
            "first": "broadcast",
            "gather": "all_gather_object",
            "own": "shard",
            "own_samples": "shard_indices",
            "whole": "all_gather",
            **_RANKS,
            **_TAKE_FIGURES,
        }
    },
    "atarilab.learning.replay": {"Replay": {"draw": "sample"}},
    "atarilab.routes.archive": {"Archive": _FIGURES},
    "atarilab.routes.course": {"Step": _SIGHT},
    "atarilab.routes.curriculum": {"Curriculum": _FIGURES},
    "atarilab.routes.finding": {"Finder": _FIGURES},
    "atarilab.routes.scout": {"Find": _SIGHT},
    "atarilab.routes.shortening": {"Shortener": _FIGURES},
    "atarilab.runs.checkpoints": {"Checkpoint": _BLUEPRINTS},
    "atarilab.runs.run": {"Run": _ATLAS | _BLUEPRINTS},
    "models": {"ActorCritic": _BLUEPRINT | _WHITENER, "QNetwork": _BLUEPRINT},
    "train_a3c": {"Worker": _POOL},
    "train_dqn": {"Agent": _BLUEPRINTS, "Learner": _POOL | _TAKE_FIGURES},
    "train_rnd": {
        "Actor": _POOL
        | {"ranks": "agent.rollout.ranks", "starts": "agent.rollout.next_starts", "state": "agent.rollout.state"},
        "Agent": _BLUEPRINTS | {"ranks": "rollout.ranks", "whiteners": "obs_normalisers"},
    },
    "train_route": {"Student": _POOL | _TAKE_FIGURES},
}
"""A class's old methods and attributes."""

ARGUMENTS = {
    "atarilab.analysis.findings": {"Case.__init__": _ATLAS, "diagnose": _ATLAS},
    "atarilab.analysis.report": {"page": _ATLAS},
    "atarilab.exploration.bonus": {"Transitions.__init__": _STATES},
    "atarilab.kernels.patches": {"convolve": _WHITENER},
    "atarilab.learning.encoders": {
        f"{name}.forward": _WHITENER for name in ("ImageEncoder", "Network", "VectorEncoder")
    },
    "atarilab.learning.means": {"Means.add": _FIGURES},
    "atarilab.learning.q_heads": {
        f"{name}.fit": {"now": "estimate", "future": "next_estimate"} for name in ("Categorical", "Quantiles", "Scalar")
    },
    "atarilab.learning.ranks": {
        "GatheredVectorEnv.__init__": _POOL,
        "Ranks.__init__": _RANKS,
        "Ranks.all_reduce_metrics": _FIGURES,
    },
    "atarilab.learning.workers": {"WorkerLink.add": _FIGURES},
    "atarilab.logs.pyramid": {"draw": _ATLAS},
    "atarilab.logs.writer": {"Logs.write_point": _FIGURES},
    "atarilab.playing.maze_maps": {"survey": _ATLAS},
    "atarilab.routes.archive": {"Archive.absorb": _TRIPS},
    "atarilab.routes.cell_features": {"Bearing.after": _SIGHT},
    "atarilab.routes.course": dict.fromkeys(
        ("Course.advance", "Course.locate", "Step.__new__", "Step._replace"), _SIGHT
    ),
    "atarilab.routes.finding": {"Finder.__init__": _POOL},
    "atarilab.routes.scout": {"Find.__new__": _SIGHT, "Find._replace": _SIGHT},
    "atarilab.routes.shortening": {"Shortener.absorb": _TRIPS},
    "atarilab.runs.checkpoints": {"Checkpoint.__init__": _BLUEPRINTS},
    "atarilab.runs.command_line": {"parse_trainer": {"presets": "presets_folder"}},
    "atarilab.runs.follower": {"Follower.log": _FIGURES},
    "atarilab.runs.run": {"Run.__init__": _BLUEPRINTS, "Run.log": _FIGURES},
    "atarilab.runs.saving": {"Saver.__init__": _BLUEPRINTS},
    "train_a3c": {"Owner.gather": {"team": "workers"}, "Worker.__init__": _POOL},
    "train_dqn": {"Learner.__init__": _POOL},
    "train_rnd": {"Actor.__init__": _POOL},
    "train_route": {"Student.__init__": _POOL, "collect": _POOL},
}
"""A function's old keywords."""

ADAPTERS = {
    "atarilab.exploration.bonus": "atarilab.compat.formats:adapt_bonus",
    "atarilab.learning.encoders": "atarilab.compat.formats:adapt_encoders",
    "atarilab.learning.policy_losses": "atarilab.compat.released_methods:adapt_policy_losses",
    "models": "atarilab.compat.released_encoders:adapt_models",
    "train_a3c": f"{_SCRIPTS}:adapt_a3c",
    "train_rnd": f"{_SCRIPTS}:adapt_rnd",
    "train_route": f"{_SCRIPTS}:adapt_route",
}
"""For what is more than a new name: a function that is given the module's globals."""

CHANGED = {*GLOBALS, *MEMBERS, *ARGUMENTS, *ADAPTERS}
