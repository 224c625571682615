"""Serve stock levels over HTTP. Settings are read once, from /app/service.ini."""

import configparser
import json
import os
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

config = configparser.ConfigParser()
config.read_string(Path("/app/service.ini").read_text())
ADDRESS = (config.get("server", "host"), config.getint("server", "port"))
STOCK = json.loads(Path(config.get("stock", "file")).read_text())
LOW_BELOW = config.getint("stock", "low_below")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        item = self.path.removeprefix("/stock/")
        if self.path == "/health":
            self.reply(200, {"status": "ok", "pid": os.getpid()})
        elif item in STOCK:
            self.reply(200, {"item": item, "left": STOCK[item], "low": STOCK[item] < LOW_BELOW})
        else:
            self.reply(404, {"error": "not found"})

    def reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True


if __name__ == "__main__":
    with Server(ADDRESS, Handler) as server:
        print("Listening on", *ADDRESS, flush=True)
        server.serve_forever()
