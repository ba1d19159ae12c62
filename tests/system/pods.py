"""A real Kubernetes cluster, and the Job of `kubernetes/` in it."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from harness import RANKWARDEN, ROOT, require, wait_for
from sandbox import Sandbox

PACKAGES = ["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd", "coredns"]
#: A name that was asked for too early, or whose pod was replaced, is wrong for 30 s.
PATIENCE = 180


def kubernetes_programs():
    """From conda-forge, kept in `.environments/`."""
    place = ROOT / ".environments" / "kubernetes"
    place.parent.mkdir(exist_ok=True)
    with open(f"{place}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (place / ".built").exists():
            require(shutil.which("micromamba"), "micromamba")
            shutil.rmtree(place, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--quiet", "--prefix", place, "--channel", "conda-forge"]
            subprocess.run([*create, *PACKAGES], check=True, capture_output=True)
            (place / ".built").touch()
    return place / "bin"


class Kubernetes(Sandbox):
    def __init__(self, lab):
        super().__init__(lab, "kubernetes-sandbox", SANDBOX_KUBERNETES_BIN=str(kubernetes_programs()))

    def get(self, kind):
        return json.loads(self(f"kubectl get {kind} --output json"))["items"]

    def close(self):
        print(self.attempt("kubectl get pods; for pod in $(kubectl get pods -o name); do kubectl logs $pod; done")[1])
        super().close()


class IndexedJob:
    """`kubernetes/indexed-job.yaml`, changed only to run this machine's Python on one CPU rank in each pod."""

    def __init__(self, cluster, lab, name, script, flags=(), grace=None, with_service=True):
        self._cluster, self._lab, self.name = cluster, lab, name
        text = (ROOT / "kubernetes/indexed-job.yaml").read_text()
        text = text.replace(": train\n", f": {name}\n").replace("train-0.train", f"{name}-0.{name}")
        self._service, job = yaml.safe_load_all(text)
        pod = job["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        container |= {"image": "sandbox.test/host:1", "command": [RANKWARDEN, "run"], "workingDir": str(lab.folder)}
        container["args"][-1:] = [f"--run-dir={lab / name}/$(POD)", *flags, script]
        container["env"] += [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]
        container["env"] += [{"name": "OMP_NUM_THREADS", "value": "1"}]
        # A quota of 1.5 cores makes `--nproc-per-node=auto` one rank.
        container["resources"] = {"limits": {"cpu": "1500m"}, "requests": {"cpu": "10m"}}
        if grace:
            pod["terminationGracePeriodSeconds"] = grace
            container["args"].insert(-1, f"--stop-deadline={grace}")
        for number, path in enumerate(map(str, {"/usr", sys.base_prefix, sys.prefix, ROOT, lab.folder})):
            pod["volumes"].append({"name": f"host{number}", "hostPath": {"path": path}})
            container["volumeMounts"].append({"name": f"host{number}", "mountPath": path})
        if with_service:
            self.add_service()
        self._apply(job)

    def add_service(self):
        self._apply(self._service)

    def _apply(self, resource):
        path = self._lab.file(f"{self.name}-{resource['kind']}.json", json.dumps(resource))
        self._cluster(f"kubectl apply --filename {path}")

    @property
    def pods(self):
        """Oldest first within each index."""
        pods = self._cluster.get(f"pods --selector job-name={self.name}")
        return sorted(pods, key=lambda pod: (index_of(pod), pod["metadata"]["creationTimestamp"]))

    def running(self, index):
        def find():
            return [pod for pod in self.pods if index_of(pod) == index and pod["status"]["phase"] == "Running"]

        return poll(find, f"pod {index} to run")[-1]["metadata"]["name"]

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = self._lab.file("eviction.json", json.dumps(eviction))
        self._cluster(f"kubectl create --raw /api/v1/namespaces/default/pods/{pod}/eviction --filename {path}")

    def await_end(self):
        def condition():
            (job,) = self._cluster.get(f"jobs --field-selector metadata.name={self.name}")
            return {each["type"] for each in job["status"].get("conditions", ())} & {"Complete", "Failed"}

        return poll(condition, "the Job to end").pop()

    def delete(self):
        self._cluster(f"kubectl delete job {self.name} --cascade=foreground --timeout={PATIENCE}s")

    def _run_file(self, pod, name):
        return next((self._lab / self.name / pod).glob(f"**/{name}"), Path(os.devnull)).read_text()

    def result(self, pod):
        return json.loads(self._run_file(pod, "result.json"))

    def events(self, pod, name):
        lines = self._run_file(pod, "events.jsonl").splitlines(keepends=True)
        return [each for line in lines if line.endswith("\n") and (each := json.loads(line))["event"] == name]


def index_of(pod):
    return int(pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"])


def poll(condition, what):
    """Each look starts kubectl, so they are spaced out."""
    return wait_for(condition, what, PATIENCE, pause=0.5)
