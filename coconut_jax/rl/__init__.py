"""Reinforcement learning on a trained run. Start with grpo.py, and then step.py."""
