"""What every stand-in for a web service is built on."""

import http.server
import sys
import threading


class LoopbackServer(http.server.ThreadingHTTPServer):
    """Serves on a free port of 127.0.0.1 inside a `with` block."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients hang up, and get killed
            super().handle_error(request, client_address)
