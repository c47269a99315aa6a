"""`Pipe`, which spreads an `nn.Sequential` over the devices of one process."""
