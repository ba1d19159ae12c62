"""Private APIs of CPython 3.9 and later.

Every process of the job loads this package, and each file costs it time. So the two smallest subjects are here.
"""

import _json
import _socket

# Sockets and JSON strings, without `socket` and `json`, which import `enum`, `re` and more.
c_socket = _socket
quote_json_string = _json.encode_basestring_ascii

#: Functions of `atexit`.
CLEAR_HOOKS, RUN_HOOKS, COUNT_HOOKS = "_clear", "_run_exitfuncs", "_ncallbacks"
#: A dict on the class `weakref.finalize`. Each value is a finalizer that has not run, and has its callback in `func`.
FINALIZER_TABLE = "_registry"
