"""The manifests on a real API server, with the test playing Job controller and kubelet."""

import base64
import json
import re
import secrets
import signal
import ssl
import textwrap
import urllib.request
from pathlib import Path

import pytest
import yaml

from stagewire.launcher.cli import main
from tests.launcher.launch import OBEY, PRELUDE, STAGEWIRE, heard, succeed
from tests.servers import fetch

EXAMPLES = Path(__file__).parents[2] / "examples"
JOB = "--name gpt --image registry.invalid/gpt:1"


@pytest.fixture
def manifests(capfd):
    def print_them(flags, *arguments):
        assert main(["kubernetes", *JOB.split(), *flags.split(), *arguments]) == 0
        return capfd.readouterr().out

    return print_them


def apply(cluster, namespace, text):
    """The objects as the server stored them. It is the server that reads the YAML."""
    trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cluster.ca_cert))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
    headers = {"Authorization": f"Bearer {cluster.admin_token}", "Content-Type": "application/yaml"}
    stored = {}
    for document in text.split("\n---\n"):
        version, kind = map(yaml.safe_load(document).get, ("apiVersion", "kind"))
        root = f"{cluster.url}/{'apis' if '/' in version else 'api'}/{version}"
        url = f"{root}/namespaces/{namespace}/{kind.lower()}s?fieldValidation=Strict"
        with opener.open(urllib.request.Request(url, document.encode(), headers)) as response:
            assert "Warning" not in response.headers, response.headers["Warning"]
            stored[kind] = json.load(response)
    return stored


def expand(argument, environment):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: environment[m[1]] if m[1] else "$", argument)


def test_the_pods_outlive_their_first_under_their_own_service_account(
    kubernetes, manifests, launch, free_port, tmp_path
):
    backend = pytest.importorskip("stagewire.elastic.rendezvous.kubernetes")
    namespace = kubernetes.namespace()
    (tmp_path / "train.py").write_text(PRELUDE + "tell(argv=sys.argv[1:])" + textwrap.dedent(OBEY))
    arguments = ["3e-4", "y", "$(POD_IP)", "$$", "a: b\n---\n# c", "", "é", "--gpus"]
    conf = "last_call_timeout=1e6,keep_alive_interval=0.5,keep_alive_max_attempt=5"
    flags = f"--namespace {namespace} --nnodes 2:3 --metrics-port {free_port()} --rdzv-conf {conf}"
    stored = apply(kubernetes, namespace, manifests(flags, "train.py", *arguments))
    secret = {"metadata": {"name": "stagewire"}, "stringData": {"secret": secrets.token_hex()}}
    kubernetes.call("POST", f"/api/v1/namespaces/{namespace}/secrets", secret)
    assert stored["Role"]["rules"] == [
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": list(backend.VERBS)}
    ]
    job = stored["Job"]["spec"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    kubernetes.await_access(namespace, pod["serviceAccountName"], "create")
    kubeconfig = kubernetes.kubeconfig(namespace, pod["serviceAccountName"])

    def start(address):
        environment = {"KUBECONFIG": kubeconfig}
        for variable in container["env"]:
            if reference := variable["valueFrom"].get("secretKeyRef"):
                path = f"/api/v1/namespaces/{namespace}/secrets/{reference['name']}"
                encoded = kubernetes.call("GET", path)["data"][reference["key"]]
                environment[variable["name"]] = base64.b64decode(encoded).decode()
            else:
                assert variable["valueFrom"]["fieldRef"]["fieldPath"] == "status.podIP"
                environment[variable["name"]] = address
        command = [expand(word, environment) for word in container["command"] + container["args"]]
        assert command[0] == "stagewire"
        return launch("", None, *command[1:], launcher=STAGEWIRE, env=environment)

    addresses = [f"127.0.0.{2 + index}" for index in range(job["parallelism"])]
    pods = list(map(start, addresses))
    assert heard(pods, "argv") == [(arguments,)] * 3
    ranks = heard(pods, "rank")
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        request = container[probe]["httpGet"]
        (port,) = (p["containerPort"] for p in container["ports"] if p["name"] == request["port"])
        assert fetch(f"http://{addresses[0]}:{port}{request['path']}")[0] == 200

    first, *others = (pods[ranks.index((rank,))] for rank in range(3))
    first.send(signal.SIGKILL)
    heard(others, "argv")
    assert heard(others, "rank", "size", "generation") == [(0, 2, 1), (1, 2, 1)]

    # A replacement joins. Deleting it again, as `kubectl delete pod` does, must not fail the Job.
    replacement = start("127.0.0.9")
    heard([*others, replacement], "argv")
    assert heard([*others, replacement], "size") == [(3,)] * 3
    replacement.send(signal.SIGTERM)
    (fatal,) = (r for r in job["podFailurePolicy"]["rules"] if r["action"] == "FailJob")
    assert replacement.finish() not in [0, *fatal["onExitCodes"]["values"]]
    heard(others, "argv")
    assert heard(others, "size", "generation", "restarts") == [(2, 3, 0)] * 2
    succeed(others)


def test_resources_volumes_and_grace_reach_the_pod(kubernetes, manifests):
    flags = (
        "--gpus 8 --cpu 32 --memory 256Gi --checkpoint-claim shared --shutdown-timeout 100.5 "
        "--nnodes 2 --rdzv-backend etcd --rdzv-endpoint etcd --secret mine -m trainer"
    )
    namespace = kubernetes.namespace()
    labels = {"pod-security.kubernetes.io/warn": "baseline"}
    kubernetes.call(
        "PUT",
        f"/api/v1/namespaces/{namespace}",
        {"metadata": {"name": namespace, "labels": labels}},
    )
    stored = apply(kubernetes, namespace, manifests(flags))
    assert list(stored) == ["Job"]  # With etcd, the pods need no rights.
    pod = stored["Job"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"memory": "256Gi", "nvidia.com/gpu": "8"}
    assert {"--nproc-per-node=8", "--module", "--rdzv-id=gpt"} < set(container["args"])
    assert pod["terminationGracePeriodSeconds"] > 101
    assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == "shared"
    assert pod["automountServiceAccountToken"] is False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--image a x.py", "--name is needed"),
        ("--name My_Job --image a x.py", "as in my-job"),
        (JOB, "a script is needed"),
        (f"{JOB} --memory 64 x.py", "with its unit"),
        (f"{JOB} --nnodes 3:2 x.py", "MIN:MAX"),
        (f"{JOB} --node-rank 0 x.py", "the same command"),
        (f"{JOB} --nnodes 2 --rdzv-backend static x.py", "no fixed ranks"),
        (f"{JOB} --checkpoint-claim a --checkpoint-size 1Gi x.py", "already has a size"),
        (f"{JOB} x.py \udcff", "UTF-8"),
    ],
)
def test_bad_flags_print_no_manifest(capfd, flags, message):
    assert main(["kubernetes", *flags.split()]) == 2
    output, errors = capfd.readouterr()
    assert (output, message in errors) == ("", True), errors


def test_the_kubeflow_examples_command_runs_on_kubeflows_variables(launch, free_port, tmp_path):
    trainer = yaml.safe_load((EXAMPLES / "kubernetes/kubeflow.yaml").read_text())["spec"]["trainer"]
    _, *flags, script = trainer["command"]
    assert (EXAMPLES.parent / script).exists()
    environment = {
        "PET_NNODES": str(trainer["numNodes"]),
        "PET_NPROC_PER_NODE": str(trainer["numProcPerNode"]),
        "PET_MASTER_ADDR": "localhost",
        "PET_MASTER_PORT": str(free_port()),
        "PET_RDZV_ENDPOINT": "",
    }
    nodes = [
        launch(" ".join(flags), OBEY, launcher=STAGEWIRE, env=environment | {"PET_NODE_RANK": rank})
        for rank in "01"
    ]
    assert heard(nodes, "rank", "size") == [(0, 2), (1, 2)]
    succeed(nodes)
