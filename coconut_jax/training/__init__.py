"""Presets, the curriculum, its batches, and the train step."""
