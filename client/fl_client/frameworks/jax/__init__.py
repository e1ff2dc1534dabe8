"""The adapter for JAX, which trains with optax."""
