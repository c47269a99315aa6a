"""What the launcher needs of the machine: clocks, signals, processes and devices."""
