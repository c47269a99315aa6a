"""Stagewire: RPC and pipeline-parallel training over a C++ tensor transport.

Nothing is imported here, so that the launcher starts without loading the layers below it.
"""
