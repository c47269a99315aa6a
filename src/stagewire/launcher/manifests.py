"""The Kubernetes objects of an elastic job, and their YAML.

The agents restart workers. Kubernetes only replaces pods that are lost, and ends the Job when an
agent says that the job is over.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import yaml

from stagewire.elastic.job import Job

_Object = dict[str, Any]

#: `EX_TEMPFAIL`: the pod has gone, but the job has not ended.
_DEPARTED = 75
#: Seconds, after the workers' grace period, to kill them and leave the rendezvous.
_FAREWELL = 15
_HEADER = """\
# The pods need a Secret. Make it once in each namespace:
#   python -c 'import secrets; print(secrets.token_hex())' |
#     kubectl {namespace}create secret generic {secret} --from-file=secret=/dev/stdin
"""


@dataclass(frozen=True)
class Workload:
    job: Job
    metrics_port: int
    #: For `stagewire run`.
    arguments: list[str]
    name: str
    image: str
    namespace: str = ""
    gpus: int = 0
    cpu: str = ""
    memory: str = ""
    secret: str = "stagewire"
    checkpoint_size: str = "100Gi"
    storage_class: str = ""
    checkpoint_claim: str = ""

    @property
    def meets_at_the_api(self) -> bool:
        return self.job.rendezvous.backend == "kubernetes"

    @property
    def claim(self) -> str:
        return self.checkpoint_claim or f"{self.name}-checkpoints"

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "stagewire", "app.kubernetes.io/instance": self.name}


def render(workload: Workload) -> str:
    objects = [
        *(_access(workload) if workload.meets_at_the_api else ()),
        *(() if workload.checkpoint_claim else [_claim(workload)]),
        _job(workload),
    ]
    namespace = f"-n {workload.namespace} " if workload.namespace else ""
    header = _HEADER.format(namespace=namespace, secret=workload.secret)
    return header + str(yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=1 << 30))


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Kubernetes reads more things as numbers and booleans than PyYAML does, such as 3e-4 and y.
        plain = re.fullmatch(r"[A-Za-z/][\w./-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _object(workload: Workload, version: str, kind: str, name: str = "", **body: Any) -> _Object:
    metadata = {"name": name or workload.name, "namespace": workload.namespace}
    metadata = _present(metadata | {"labels": workload.labels})
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _present(fields: _Object) -> _Object:
    return {name: value for name, value in fields.items() if value}


def _access(workload: Workload) -> list[_Object]:
    rbac = "rbac.authorization.k8s.io"
    rule = {
        "apiGroups": [""],
        "resources": ["configmaps"],
        "verbs": ["get", "list", "watch", "create", "update", "delete"],
    }
    return [
        _object(workload, "v1", "ServiceAccount"),
        _object(workload, f"{rbac}/v1", "Role", rules=[rule]),
        _object(
            workload,
            f"{rbac}/v1",
            "RoleBinding",
            roleRef={"apiGroup": rbac, "kind": "Role", "name": workload.name},
            subjects=[{"kind": "ServiceAccount", "name": workload.name}],
        ),
    ]


def _claim(workload: Workload) -> _Object:
    spec = {
        "accessModes": ["ReadWriteMany"],
        "storageClassName": workload.storage_class,
        "resources": {"requests": {"storage": workload.checkpoint_size}},
    }
    return _object(workload, "v1", "PersistentVolumeClaim", workload.claim, spec=_present(spec))


def _job(workload: Workload) -> _Object:
    pods = workload.job.rendezvous.max_nodes
    over = {"containerName": "agent", "operator": "In", "values": [1, 2]}
    scraping = {"prometheus.io/scrape": "true", "prometheus.io/port": str(workload.metrics_port)}
    spec = {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        "backoffLimit": 6 * pods,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
                {"action": "FailJob", "onExitCodes": over},
            ]
        },
        # An agent succeeds only when all have. A pod that is still pending must not start afresh.
        "successPolicy": {"rules": [{"succeededCount": 1}]},
        "template": {
            "metadata": {"labels": workload.labels, "annotations": scraping},
            "spec": _pod(workload),
        },
    }
    return _object(workload, "batch/v1", "Job", spec=spec)


def _pod(workload: Workload) -> _Object:
    account: _Object = {"automountServiceAccountToken": False}
    if workload.meets_at_the_api:
        account = {"serviceAccountName": workload.name}
    return account | {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(workload.job.grace) + _FAREWELL,
        # Otherwise a Service called "pet" or "stagewire" would set our variables.
        "enableServiceLinks": False,
        "securityContext": {
            "fsGroup": 1000,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(workload)],
        "volumes": [
            {"name": "checkpoints", "persistentVolumeClaim": {"claimName": workload.claim}},
            # A container's own is too small for NCCL and for a DataLoader's workers.
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
    }


def _container(workload: Workload) -> _Object:
    def probe(path: str, period: int, failures: int) -> _Object:
        timing = {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}
        return {"httpGet": {"path": path, "port": "metrics"}, **timing}

    own = ["--local-addr=$(POD_IP)", "--metrics-addr=$(POD_IP)", f"--departure-code={_DEPARTED}"]
    secret = {"secretKeyRef": {"name": workload.secret, "key": "secret"}}
    resources = {
        "requests": _present({"cpu": workload.cpu, "memory": workload.memory}),
        "limits": _present({"memory": workload.memory, "nvidia.com/gpu": workload.gpus}),
    }
    return {
        "name": "agent",
        "image": workload.image,
        "command": ["stagewire", "run"],
        # The kubelet expands $(NAME), and reads $$ as $.
        "args": [*own, *(argument.replace("$", "$$") for argument in workload.arguments)],
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "STAGEWIRE_SECRET", "valueFrom": secret},
        ],
        "ports": [{"name": "metrics", "containerPort": workload.metrics_port}],
        "resources": _present(resources),
        "startupProbe": probe("/healthz", 2, 60),
        "livenessProbe": probe("/healthz", 10, 6),
        "readinessProbe": probe("/readyz", 5, 1),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": "checkpoints", "mountPath": "/checkpoints"},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }
