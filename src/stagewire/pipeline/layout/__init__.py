"""Cuts a model into chunks, and says which stage has each layer and each weight."""

from stagewire.pipeline.layout.plan import Layout, LayoutOptions, lay_out

__all__ = ["Layout", "LayoutOptions", "lay_out"]
