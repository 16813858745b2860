"""Coconut, the chain of continuous thought, in JAX.

There is a function for each command, and `load` returns a trained model. `coconut_jax.methods`
exports what a method of your own needs.
"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, so `--help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
