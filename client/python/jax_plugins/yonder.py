"""Lets JAX find the plugin in a checkout. An installed package has an entry point instead."""

from yonder_jax import initialize

__all__ = ["initialize"]
