"""Real etcd and Kubernetes API servers on loopback, for tests.

The programs come from PATH, or from beside the Python that runs the tests. Without them a test
skips, or fails if STAGEWIRE_REQUIRE_SERVERS is set. To use a fixture, import it in a conftest.py.
"""

import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest


def program(name):
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if path := shutil.which(name, path=folders):
        return path
    reason = f"{name} is not installed; `make servers` gets it from conda-forge"
    return (pytest.fail if os.environ.get("STAGEWIRE_REQUIRE_SERVERS") else pytest.skip)(reason)


def hold_port(stack):
    """A port that nobody else is given, and that a server with SO_REUSEADDR can listen on."""
    holder = stack.enter_context(socket.socket())
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]


def certificate(folder, name):
    """Makes a self-signed certificate for 127.0.0.1, and returns its path and its key's."""
    paths = str(folder / f"{name}.crt"), str(folder / f"{name}.key")
    command = "req -x509 -newkey rsa:2048 -nodes -days 2"
    names = "-subj", f"/O={name}", "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program("openssl"), *command.split(), *names, "-out", paths[0], "-keyout", paths[1]],
        check=True,
        capture_output=True,
    )
    return paths


def fetch(url, body=None, *, method=None, headers=None, context=None):
    """The status and the text of an answer."""
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **(headers or {})}
    try:
        response = opener.open(
            urllib.request.Request(url, data, headers, method=method), timeout=10
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


class Process:
    """A server that can be killed and started again."""

    def __init__(self, command, log):
        self._command = command
        self._log = log
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def await_ready(self, ready):
        deadline = time.monotonic() + 100
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if ready():
                    return
            time.sleep(0.05)
        pytest.fail(f"{self._command[0]} did not come up:\n{self._log.read_text()[-3000:]}")

    def kill(self):
        self._process.kill()
        self._process.wait()


class Etcd:
    """A cluster. With `tls`, it also demands the certificate that `conf` names."""

    def __init__(self, folder, size=1, *, tls=False):
        with ExitStack() as stack:
            self.endpoints = [f"127.0.0.1:{hold_port(stack)}" for _ in range(size)]
            self.urls = [f"http{'s' * tls}://{endpoint}" for endpoint in self.endpoints]
            peers = [f"http://127.0.0.1:{hold_port(stack)}" for _ in range(size)]
            cluster = ",".join(f"m{index}={peer}" for index, peer in enumerate(peers))
            shared = [f"--initial-cluster={cluster}", "--heartbeat-interval=50"]
            shared += "--election-timeout=500", "--bcrypt-cost=4"
            #: For `--rdzv-conf`.
            self.conf, self._context = "", None
            if tls:
                cert, key = certificate(folder, "etcd")
                shared += f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}"
                shared.append("--client-cert-auth")
                self.conf = f"ca_cert={cert},ssl_cert={cert},ssl_cert_key={key}"
                self._context = ssl.create_default_context(cafile=cert)
                self._context.load_cert_chain(cert, key)
            self.members = []
            for index, (url, peer) in enumerate(zip(self.urls, peers, strict=True)):
                own = [
                    f"--name=m{index}",
                    f"--data-dir={folder}/m{index}",
                    f"--listen-client-urls={url}",
                    f"--advertise-client-urls={url}",
                    f"--listen-peer-urls={peer}",
                    f"--initial-advertise-peer-urls={peer}",
                ]
                member = Process([program("etcd"), *own, *shared], folder / f"m{index}.log")
                stack.callback(member.kill)
                self.members.append(member)
            for index in range(size):
                self.await_ready(index)
            self.close = stack.pop_all().close

    def await_ready(self, index=0):
        url = f"{self.urls[index]}/v3/kv/range"
        self.members[index].await_ready(
            lambda: fetch(url, {"key": "AA=="}, context=self._context)[0] < 500
        )

    def post(self, path, body, index=0):
        status, text = fetch(f"{self.urls[index]}/v3/{path}", body, context=self._context)
        assert status == 200, text
        return json.loads(text)

    def leader(self):
        states = [self.post("maintenance/status", {}, index) for index in range(len(self.urls))]
        return [state["header"]["member_id"] for state in states].index(states[0]["leader"])


class Kubernetes:
    """An API server with RBAC. No controller runs, so nothing makes pods or deletes in cascade."""

    def __init__(self, folder):
        command, self._folder = program("kube-apiserver"), folder
        with ExitStack() as stack:
            storage = stack.enter_context(closing(Etcd(folder)))
            port = hold_port(stack)
            self.url = f"https://127.0.0.1:{port}"
            self.ca_cert, key = certificate(folder, "apiserver")
            self._context = ssl.create_default_context(cafile=self.ca_cert)
            self.admin_token = secrets.token_hex()
            (folder / "tokens.csv").write_text(f"{self.admin_token},admin,admin,system:masters\n")
            flags = {
                "etcd-servers": storage.urls[0],
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "secure-port": port,
                "permit-address-sharing": "true",
                "tls-cert-file": self.ca_cert,
                "tls-private-key-file": key,
                "token-auth-file": folder / "tokens.csv",
                "authorization-mode": "RBAC",
                "service-account-issuer": self.url,
                "service-account-key-file": key,
                "service-account-signing-key-file": key,
                "service-cluster-ip-range": "10.0.0.0/24",
                "endpoint-reconciler-type": "none",
            }
            arguments = [f"--{name}={value}" for name, value in flags.items()]
            self.process = Process([command, *arguments], folder / "apiserver.log")
            stack.callback(self.process.kill)
            self.await_ready()
            self.close = stack.pop_all().close

    def await_ready(self):
        self.process.await_ready(lambda: self._fetch("GET", "/readyz")[0] == 200)

    def _fetch(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self.admin_token}"}
        return fetch(self.url + path, body, method=method, headers=headers, context=self._context)

    def call(self, method, path, body=None):
        """Acts as the cluster's administrator."""
        status, text = self._fetch(method, path, body)
        assert status < 300, text
        return json.loads(text)

    def namespace(self):
        """Makes a new one."""
        name = f"test-{secrets.token_hex(4)}"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    def kubeconfig(self, namespace, account=None):
        """The path of a file that acts as an existing service account, or as the administrator."""
        token = self.admin_token
        if account:
            path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
            token = self.call("POST", path, {"spec": {}})["status"]["token"]
        cluster = {"server": self.url, "certificate-authority": self.ca_cert}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        content = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        file = self._folder / f"{namespace}-{account}.json"
        file.write_text(json.dumps(content))
        return str(file)

    def account(self, namespace, verbs):
        """Makes a service account that may do only `verbs` to ConfigMaps, and returns its name."""
        name = f"account-{secrets.token_hex(4)}"
        named = {"metadata": {"name": name}}
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}"
        self.call("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", named)
        rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": list(verbs)}
        self.call("POST", f"{rbac}/roles", {**named, "rules": [rule]})
        binding = {
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
        }
        self.call("POST", f"{rbac}/rolebindings", named | binding)
        self.await_access(namespace, name, verbs[0])
        return name

    def await_access(self, namespace, account, verb):
        """The authorizer learns of a binding a moment after it is made."""
        spec = {
            "user": f"system:serviceaccount:{namespace}:{account}",
            "resourceAttributes": {"namespace": namespace, "verb": verb, "resource": "configmaps"},
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        self.process.await_ready(
            lambda: self.call("POST", path, {"spec": spec})["status"]["allowed"]
        )


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """Shared by all tests: use a run id of your own, and make an `Etcd` to break one."""
    with closing(Etcd(tmp_path_factory.mktemp("etcd"))) as server:
        yield server


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    """Shared by all tests: use a namespace of your own."""
    with closing(Kubernetes(tmp_path_factory.mktemp("kubernetes"))) as server:
        yield server
