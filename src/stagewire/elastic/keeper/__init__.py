"""The keeper: the agent's child, which starts, watches and kills the workers as it is told."""
