"""The one lock under which kernels are imported and models are analysed and compiled.

A process forks only while no other thread holds it, since the child would wait for ever for an
import or a build that was under way. With one lock there is also no order to take them in.
"""

from __future__ import annotations

import os
import threading

PREPARING = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=PREPARING.acquire,
        after_in_parent=PREPARING.release,
        after_in_child=PREPARING.release,
    )
