"""What happens between the start of a worker's interpreter and the first line of its script."""

import os
import sys

from . import ERROR_VARIABLE, PATH_VARIABLE, PULSE_VARIABLE, TEMPLATE_VARIABLE
from .errors import ErrorReporter
from .lingering import StoreHolder


def start() -> None:
    if path := os.environ.pop(PATH_VARIABLE, ""):
        os.environ["PYTHONPATH"] = path[1:]
    else:
        os.environ.pop("PYTHONPATH", None)
    _run_hidden_sitecustomize()
    reporter = ErrorReporter()
    if TEMPLATE_VARIABLE in os.environ:
        # Python would print an error and go on, and a template must never run the script.
        try:
            from .template import serve

            serve()
        except BaseException:
            sys.__excepthook__(*sys.exc_info())
            os._exit(1)
    reporter.report_to(os.environ.pop(ERROR_VARIABLE, ""))
    StoreHolder(reporter)
    if PULSE_VARIABLE in os.environ:
        from .pulse import open_pulse

        open_pulse()


def _run_hidden_sitecustomize() -> None:
    """Runs the installation's own `sitecustomize`, which the hook's was found ahead of."""
    hook = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except Exception as error:
        sys.modules["sitecustomize"] = hook  # The import that is under way expects to find one.
        if not (isinstance(error, ImportError) and error.name == "sitecustomize"):
            print(f"Error in sitecustomize: {error!r}", file=sys.stderr)
