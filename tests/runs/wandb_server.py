"""A stand-in for W&B's service on loopback, with just enough of its API to take runs and to feed an agent."""

import base64
import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY, ENTITY = "0" * 40, "lab"  # the only ones that it accepts


class WandbServer(ThreadingHTTPServer):
    """Attributes:
    runs: By id, what each run's last upsert said.
    lines: By run id and file name, the lines that were streamed, by their offset.
    down: While true for it, a request gets a 500.
    commands: What agents are told next.
    stopped: The display names of the runs whose Stop button has been pressed.
    exit_codes: By run id, how each finished run ended.
    views: The workspaces that were saved.
    bodies: All that it was sent.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.lines = defaultdict(dict), defaultdict(lambda: defaultdict(dict))
        self.down, self.commands, self.sweep = lambda path: False, [], ""
        self.stopped, self.exit_codes, self.bodies = set(), {}, []
        self.views = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def history(self, run):
        return [json.loads(line) for _, line in sorted(self.lines[run]["wandb-history.jsonl"].items())]

    def summary(self, run):
        return json.loads(self.lines[run]["wandb-summary.json"][0])

    def reply(self, path, body, authorization):
        """The status and content of the response."""
        if self.down(path):
            return 500, {}
        if path.endswith("/graphql"):
            if authorization != "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
                return 401, {"errors": [{"message": "user is not logged in"}]}
            request = json.loads(body)
            query, variables = request["query"], request.get("variables") or {}
            if "upsertBucket" in query and (entity := variables.get("entity")) not in (None, "", ENTITY):
                return 404, {"errors": [{"message": f"entity {entity} not found during upsertBucket"}]}
            return 200, {"data": self.answer(query, variables)}
        if path.endswith("/file_stream"):
            run, content = path.split("/")[-2], json.loads(body)
            for name, chunk in content.get("files", {}).items():
                self.lines[run][name] |= dict(enumerate(chunk["content"], chunk["offset"]))
            if content.get("complete"):
                self.exit_codes[run] = content.get("exitcode")
            return 200, {"stopped": self.runs[run].get("displayName") in self.stopped}
        return 200, {}

    def answer(self, query, variables):
        project = {"id": "p", "name": "ssd_lightning", "entity": {"id": "e", "name": "lab"}}
        if "upsertBucket" in query:
            run = self.runs[variables["name"]] if variables.get("name") else self.runs[variables["id"]]
            run |= {key: value for key, value in variables.items() if value is not None}
            bucket = {"id": run["name"], "name": run["name"], "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"config": "{}", "historyLineCount": 0}, "inserted": True}}
        if "RunResumeStatus" in query:
            name, bucket = variables["name"], None
            if name in self.runs:
                tail = json.dumps([json.dumps(row) for row in self.history(name)[-1:]])
                bucket = {"id": name, "name": name, "config": "{}", "summaryMetrics": "{}", "eventsTail": "[]"}
                bucket |= {"historyTail": tail, "historyLineCount": len(self.history(name)), "tags": []}
                bucket |= {"eventsLineCount": 0, "logLineCount": 0, "wandbConfig": '{"t": 1}'}
            return {"model": project | {"bucket": bucket}}
        if "GetTeamEntity" in query and variables["name"] != "strangers":  # who exist, and take no runs of ours
            return {"entity": None}
        if "RunStoppedStatus" in query:
            return {"project": {"run": {"stopped": self.runs[variables["runId"]].get("displayName") in self.stopped}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:  # as if the service had its files already
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
            return {"createArtifact": {"artifact": artifact}}
        if "upsertView" in query:
            self.views.append(variables)
            return {"upsertView": {"view": {"id": "v", "name": variables["name"]}, "inserted": True}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            commands, self.commands = self.commands, []
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        if re.search(r"\bsweep\(", query):
            sweep = {"id": "s", "name": "s", "state": "RUNNING", "config": self.sweep, "runs": {"edges": []}}
            return {"project": {"sweep": sweep}}
        viewer = {"id": "u", "entity": "lab", "username": "lab", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}, "project": None}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.bodies.append(body)
        status, reply = self.server.reply(self.path, body, self.headers.get("Authorization"))
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *args):
        pass
