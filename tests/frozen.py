"""The fork server's last import. Its children's collections then skip, and so share, its heap."""

import atexit
import gc

gc.freeze()
atexit.register(gc.unfreeze)  # Or Triton reports its frozen objects as leaks.
