"""A run: its settings, folder and checkpoints, and what a training loop calls to log and save."""
