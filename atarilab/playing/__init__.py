"""Playing, scoring and showing trained agents."""
