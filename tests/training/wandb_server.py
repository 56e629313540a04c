"""A server on loopback that answers W&B's real client, and keeps what that sends."""

import gzip
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY = "team"
DELETED = "run {} was previously created and deleted; try a new run name"


class WandbServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted, self.refuses = {}, set(), False
        self.views = []

    def delete(self, name):
        del self.runs[name]
        self.deleted.add(name)

    def history(self, name):
        return [json.loads(line) for line in self.runs[name]["history"]]

    def answer(self, operation, given):
        if operation == "UpsertBucket":
            return self._upsert(given)
        run = self.runs.get(given.get("name"))
        if operation == "RunResumeStatus":
            return {"model": {"id": "p", "name": given["project"], "bucket": run and _stored(run)}}
        if run:
            return {"project": {"run": _stored(run)}}
        if operation and operation.startswith("UpsertView"):
            self.views.append(given)
            return {"upsertView": {"view": {"id": "v", "name": given["name"]}, "inserted": True}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/put"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        viewer = {"id": "u", "entity": ENTITY, "username": ENTITY, "flags": "{}"}
        return {"viewer": viewer | {"teams": {"edges": []}}, "serverInfo": {"features": []}}

    def _upsert(self, given):
        name = given.get("name") or given["id"]
        if name in self.deleted:
            raise PermissionError(409, DELETED.format(name))
        if self.refuses:
            raise PermissionError(403, "permission denied")
        run = self.runs.setdefault(name, {"name": name, "history": [], "summary": "{}"})
        run |= {key: value for key, value in given.items() if value is not None}
        return {"upsertBucket": {"bucket": _stored(run), "inserted": True}}

    def stream(self, name, sent):
        run, files = self.runs[name], sent.get("files") or {}
        if chunk := files.get("wandb-history.jsonl"):
            run["history"][chunk["offset"] :] = chunk["content"]
        if chunk := files.get("wandb-summary.json"):
            run["summary"] = chunk["content"][-1]
        if sent.get("complete"):
            run["exit_code"] = sent.get("exitcode")


def _stored(run):
    return {
        "id": run["name"],
        "name": run["name"],
        "displayName": run.get("displayName"),
        "state": "finished",
        "config": run.get("config", "{}"),
        "wandbConfig": '{"t": 1}',
        "summaryMetrics": run["summary"],
        "historyLineCount": len(run["history"]),
        "historyTail": json.dumps(run["history"][-1:]),
        "eventsLineCount": 0,
        "eventsTail": "[]",
        "logLineCount": 0,
        "tags": [],
        "project": {"id": "p", "name": run["project"], "entity": {"id": "e", "name": ENTITY}},
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        code, answer = 200, {}
        if self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], json.loads(body))
        elif self.path == "/graphql":
            asked = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", asked["query"])
            try:
                data = self.server.answer(operation and operation[1], asked.get("variables") or {})
                answer = {"data": data}
            except PermissionError as refusal:
                code, answer = refusal.errno, {"errors": [{"message": refusal.strerror}]}
        content = json.dumps(answer).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
