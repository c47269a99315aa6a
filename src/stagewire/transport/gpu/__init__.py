"""Moves GPU arrays beside a link's messages.

A message carries only a *shipment*: the layouts of its arrays, and a ticket. The bytes take a
*lane*, which leads from one device to one of the peer's over the first channel that works.

Only `maps` is imported by a worker that has nothing to do with GPUs.
"""
