from coconut_jax.commands.cli import console

console()
