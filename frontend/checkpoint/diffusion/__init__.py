"""Reads a component of a diffusers pipeline: a transformer, a UNet, a ControlNet or a VAE.

Nothing states what inputs such a model takes. `conventions` guesses from the names of its
arguments, `search` corrects the guess by running the model on fake tensors, and `extents` finds
which sizes may vary.

An optional argument is taken if pipelines usually give it, or if some weights are there for it
alone.
"""
