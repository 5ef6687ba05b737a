"""A W&B server on loopback, and the variables that keep the real libraries on this machine."""

import gzip
import importlib.util
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

WANDB_KEY = "0123456789abcdef0123456789abcdef01234567"
NO_TELEMETRY = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


def require_libraries():
    if not all(map(importlib.util.find_spec, ["wandb", "mlflow"])):
        pytest.skip("this needs the extras wandb and mlflow")


def local_variables(folder, server):
    """Both trackers get a place of the test's own, and neither gets the user's home."""
    return NO_TELEMETRY | {
        "WANDB_BASE_URL": server.url,
        "WANDB_API_KEY": WANDB_KEY,
        "WANDB_DOCKER": "",
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": server.url,
        **{f"WANDB_{kind}_DIR": str(folder / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "no_proxy": "127.0.0.1",
    }


@dataclass
class WandbRecord:
    """What the server knows of one run."""

    fields: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    state: str = "running"

    @property
    def config(self):
        return {name: item["value"] for name, item in json.loads(self.fields["config"]).items()}

    def curve(self, tag="train/loss"):
        return [(row["_step"], row[tag]) for row in map(json.loads, self.lines) if tag in row]


class WandbServer(ThreadingHTTPServer):
    """Answers what wandb's client asks in order to open, resume, fill and finish a run.

    It appends every line of history that it gets, so a step that is sent twice shows twice.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.requests = {}, []
        self.refusal = None
        """A part of a path. Requests for it are refused."""
        self.is_answering = threading.Event()
        self.is_answering.set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.is_answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # the tests kill clients

    @property
    def run(self):
        (only,) = self.runs.values()
        return only

    def graphql(self, query, variables):
        entity = {"id": "e", "name": variables.get("entity") or "someone"}
        project = {"id": "p", "name": variables.get("project"), "entity": entity}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, WandbRecord())
            run.fields |= {key: value for key, value in variables.items() if value is not None}
            bucket = {"id": name, "name": name, "displayName": run.fields.get("displayName")}
            bucket |= {"project": project, "historyLineCount": len(run.lines)}
            return {"upsertBucket": {"bucket": bucket, "inserted": not run.lines}}
        if "RunResumeStatus" in query:
            if run := self.runs.get(variables["name"]):
                run.state = "running"
            bucket = run and {
                "id": variables["name"],
                "name": variables["name"],
                "config": run.fields["config"],
                "summaryMetrics": json.dumps(run.summary),
                "historyTail": json.dumps(run.lines[-1:]),
                "historyLineCount": len(run.lines),
                "eventsTail": "[]",
                "eventsLineCount": 0,
                "logLineCount": 0,
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": bucket}}
        if "createRunFiles" in query:
            files = [{"name": n, "uploadUrl": f"{self.url}/files/{n}"} for n in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        viewer = {"id": "v", "entity": "someone", "username": "someone", "flags": "{}"}
        return {"viewer": viewer | {"teams": {"edges": []}}, "serverInfo": {"features": []}}

    def stream(self, run, body):
        files = body.get("files", {})
        run.lines += files.get("wandb-history.jsonl", {}).get("content", [])
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run.summary = json.loads(line)
        if body.get("preempting"):
            run.state = "preempted"
        if body.get("complete") and run.state != "preempted":
            run.state = {0: "finished", 255: "killed"}.get(body.get("exitcode"), "failed")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, content = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Content-Encoding"] == "gzip":
            content = gzip.decompress(content)
        server.requests.append((self.path, content.decode(errors="replace")))
        server.is_answering.wait()
        status, answer = 200, {}
        if server.refusal and server.refusal in self.path:
            status, answer = 403, {"errors": [{"message": "permission denied"}]}
        elif self.path == "/graphql":
            body = json.loads(content)
            answer = {"data": server.graphql(body["query"], body.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            server.stream(server.runs[self.path.split("/")[-2]], json.loads(content))
        reply = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_GET = do_POST

    def log_message(self, *_):
        pass


def mlflow_runs(experiment="exp"):
    """The experiment's runs, oldest first, in the store that the variables name."""
    from mlflow import MlflowClient

    found = MlflowClient().get_experiment_by_name(experiment)
    return MlflowClient().search_runs([found.experiment_id])[::-1] if found else []


def mlflow_curve(run, tag="train/loss"):
    from mlflow import MlflowClient

    return [(m.step, m.value) for m in MlflowClient().get_metric_history(run.info.run_id, tag)]
