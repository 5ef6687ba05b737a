"""Sets a host's clock wrong for Python. SKEWS has the seconds by host, as JSON."""

import json
import os
import socket
import time

_true_time = time.time
_skew = json.loads(os.environ.get("SKEWS", "{}")).get(socket.gethostname(), 0)
time.time = lambda: _true_time() + _skew
