"""The valid values of `bench --parts`. docs/results.md describes each."""

RL_PART = "grpo"  # It is also the key of its timing in the result.
# The parts that run by default.
DEFAULT_PARTS = (
    "prosqa_first",
    "prosqa_last",
    "gsm8k_last",
    "decode",
    "tiny",
    "small",
    "methods",
    RL_PART,
    "generate",
    "commands",
)
PARTS = (*DEFAULT_PARTS, "thoughts", "precision")
