"""Settings, run folders, checkpoints, logs and progress."""
