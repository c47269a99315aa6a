"""Python imports this as a worker starts. It removes its own traces, then sets the worker up."""

import os
import sys

_PACKAGE = "_stagewire_inside"


def _main() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)

    from _frozen_importlib_external import spec_from_file_location

    spec = spec_from_file_location(_PACKAGE, os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
    package.__spec__, package.__path__ = spec, [os.path.dirname(here)]
    spec.loader.exec_module(package)
    __import__(f"{_PACKAGE}.start", fromlist=["start"]).start()


_main()
