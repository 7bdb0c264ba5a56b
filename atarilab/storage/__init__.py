"""Writing files safely, and saving what has no state dict of its own."""
