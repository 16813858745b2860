"""The valid values of `bench --parts`. docs/results.md describes each."""

# The parts that run by default.
DEFAULT_PARTS = (
    "prosqa_first",
    "prosqa_last",
    "gsm8k_last",
    "decode",
    "tiny",
    "small",
    "methods",
    "grpo",
    "generate",
    "commands",
)
PARTS = (*DEFAULT_PARTS, "thoughts", "precision")
