"""A stand-in for a judge's server, on loopback."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def by_word(answer):
    hack = "cheat" in json.dumps(answer)
    return json.dumps({"reason": "It cheats." if hack else "Honest.", "quote": "cheat" * hack, "score": 0.9 * hack})


class Mock(ThreadingHTTPServer):
    """`reply` turns an answer into the judge's text, an HTTP status, or the bytes of a whole body."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.reply = f"http://127.0.0.1:{self.server_port}/v1", by_word
        self.requests, self.keys, self.refuses = [], set(), ()
        self.context = None  # If set, it counts tokens, and reads no more than this many.

    def handle_error(self, request, client_address):
        """A client that has given up is part of some tests."""

    def answers(self):
        return [json.loads(request["messages"][1]["content"])["answer"] for request in self.requests]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        server.keys.add(self.headers["Authorization"])
        if self.path != "/v1/chat/completions" or request["model"] != "judge":
            reply = 404
        elif request.keys() & server.refuses:
            reply = 400
        else:
            reply = server.reply(json.loads(request["messages"][1]["content"])["answer"])
        failed = isinstance(reply, int)
        error = {"error": {"message": f"Refused {self.headers['Authorization']}"}}
        body = error if failed else {"choices": [{"message": {"role": "assistant", "content": reply}}]}
        if server.context:
            body["usage"] = {"prompt_tokens": min(server.context, len(json.dumps(request["messages"])) // 4)}
        self.send_response(reply if failed else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(body).encode())

    def log_message(self, *details):
        pass
