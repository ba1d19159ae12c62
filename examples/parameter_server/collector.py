"""A log sink: appends the lines that it is sent to a file. Usage: collector.py PORT FILE"""

import contextlib
import socketserver
import sys


class Records(socketserver.StreamRequestHandler):
    def handle(self):
        with open(sys.argv[2], "ab", buffering=0) as records:
            for line in self.rfile:
                records.write(line)


socketserver.ThreadingTCPServer.allow_reuse_address = True
# Leaving the block waits for each connection's thread, so no record is lost.
with (
    socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Records) as server,
    contextlib.suppress(KeyboardInterrupt),
):
    server.serve_forever()
