"""Running a job's worker processes, and restarting them when one fails.

The agent imports this package, so nothing here may load torch or the native module on import.
"""
