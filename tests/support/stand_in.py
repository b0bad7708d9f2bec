"""A stand-in for `vllm serve` on loopback, built on stock transformers and PEFT, that can be made to fail."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers


class StandIn(ThreadingHTTPServer):
    """`fault` is None or one of the names below, and may be changed while it runs."""

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.fault, self.lock, self.released = model, None, threading.Lock(), threading.Event()
        self.adapters, self.names, self.previous, self.requests = {}, [], None, []
        self.tokenizer, self.length = transformers.AutoTokenizer.from_pretrained(model), 512
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, client_address):
        """A client that has given up is part of some tests."""

    def answer(self, path, request):
        if path == "/v1/models":
            return 200, {"data": [{"id": self.model, "max_model_len": 8 if self.fault == "short" else self.length}]}
        if path == "/v1/load_lora_adapter":
            return self.load(request["lora_name"], request["lora_path"])
        if path == "/v1/unload_lora_adapter":
            self.adapters.pop(request["lora_name"])
            return 200, "Success"
        if self.fault == "busy once":
            self.fault = None
            return 503, {}
        return 200, {"choices": [self.complete(self.adapters[request["model"]], request)]}

    def load(self, name, folder):
        if self.fault == "no run-time adapters":
            return 404, {"detail": "Not Found"}
        if self.fault == "low rank" and json.loads((Path(folder) / "adapter_config.json").read_text())["r"] > 2:
            return 500, {"error": {"message": "LoRA rank 4 is greater than max_lora_rank 2."}}
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model)
        if self.fault != "ignores adapters":
            model = peft.PeftModel.from_pretrained(model, folder)
        self.previous = self.adapters[name] = self.previous if self.fault == "stale" else model
        self.names.append(name)
        return 200, "Success"

    @torch.no_grad()
    def complete(self, model, request):
        generator, ids, log_probs = torch.Generator().manual_seed(request["seed"]), [], []
        self.requests.append(request)
        while len(ids) < request["max_tokens"] and not set(ids) & set(request["stop_token_ids"]):
            logits = model(input_ids=torch.tensor([request["prompt"] + ids])).logits[0, -1]
            processed = logits / request["temperature"]
            processed[processed < processed.topk(request["top_k"] or len(logits)).values[-1]] = -torch.inf
            ids.append(torch.multinomial(processed.softmax(0), 1, generator=generator).item())
            log_probs.append((processed if self.fault == "processed" else logits).log_softmax(0)[ids[-1]].item())
            if self.fault != "runs on" and any(text in self.tokenizer.decode(ids) for text in request.get("stop", ())):
                break
        return {"token_ids": None if self.fault == "no ids" else ids, "logprobs": {"token_logprobs": log_probs}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.server.fault == "hangs" and self.path == "/v1/completions":
            self.server.released.wait(30)
        if self.server.fault == "dead":
            return
        with self.server.lock:
            status, answer = self.server.answer(self.path, request)
        self.send_response(status)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
