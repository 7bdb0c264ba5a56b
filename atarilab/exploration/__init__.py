"""Exploration bonuses and action selection."""
