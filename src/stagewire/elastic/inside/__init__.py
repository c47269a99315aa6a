"""The launcher's code that runs inside a worker's interpreter, before the script does.

A worker is always the plain command `python -u SCRIPT`. The keeper puts `hook/` on its PYTHONPATH,
so Python runs `hook/sitecustomize.py` as it starts, and then the script as it would any other.
A template is the same command, which stays in the hook; each fork of it returns to run the script.

The hook loads this package by path, under a private name, since the interpreter may not have
Stagewire installed. So these modules import only the standard library and, relatively, each other.
Those that a cold worker loads import only built-in modules, which no user's file can shadow.
"""

#: The PYTHONPATH that the worker should see, after a "=" if it has one. Set with the hook.
PATH_VARIABLE = "STAGEWIRE_HOOK_PATH"
#: The FIFO that takes the worker's uncaught exception.
ERROR_VARIABLE = "STAGEWIRE_HOOK_ERRORS"
#: Set for a template alone: the descriptor of its socket to the keeper, padded with spaces.
TEMPLATE_VARIABLE = "STAGEWIRE_HOOK_TEMPLATE"
#: The worker's pulse file. Unlike the others, it stays set for the worker's own children.
PULSE_VARIABLE = "STAGEWIRE_PROGRESS_FILE"
