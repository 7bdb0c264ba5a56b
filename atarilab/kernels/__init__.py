"""Faster ways to compute standard layers. Each gives the numbers of the plain layer, up to rounding."""
