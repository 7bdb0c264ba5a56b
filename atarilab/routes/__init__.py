"""Finding a route through a hard game, and practising it. Workers load these files, so none imports torch."""
