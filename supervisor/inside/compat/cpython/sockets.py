"""Sockets and JSON strings, without `socket` and `json`, which import `enum`, `re` and more."""

import _json
import _socket

c_socket = _socket
quote_json_string = _json.encode_basestring_ascii
