"""Runs Kueue and JobSet beside a cluster, on loopback, with the objects that their own modules install."""

import base64
import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from meganode.sandbox.components.control_plane import readyz
from meganode.sandbox.pki.certificates import Authority
from meganode.sandbox.supervisor.addresses import LOOPBACK, reserved_port
from meganode.sandbox.supervisor.component import Component
from meganode.sandbox.supervisor.processes import Supervisor
from tests.support.kube.cluster import Kubectl, eventually
from tests.support.scheduler.scheduling import obj

_HERE = Path(__file__).parent
# The others are for running the controller in a pod.
_INSTALLED_KINDS = (
    *("Namespace", "CustomResourceDefinition", "Secret"),
    *("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"),
)


@contextmanager
def running_controllers(binaries, kubeconfig, directory):
    """Starts JobSet, and yields a function that starts or restarts Kueue with the given feature gates."""
    with ExitStack() as stack:
        jobset, kueue = (_Project(name, kubeconfig, directory, stack) for name in ("jobset", "kueue"))
        processes = stack.enter_context(Supervisor(directory / "logs"))

        # JobSet would look for the certificates that it makes itself in a fixed directory, so it gets ours.
        authority = Authority(directory / "authority")
        pair = authority.issue("jobset", hosts=[f"{jobset.service}.{jobset.namespace}.svc"])
        jobset.mount({"tls.crt": pair.certificate.read_bytes(), "tls.key": pair.key.read_bytes()})
        jobset.install(caBundle=base64.b64encode(authority.certificate.read_bytes()).decode())
        processes.launch(jobset.component(binaries, "v1alpha1", internalCertManagement={"enable": False}))

        def start_kueue(**gates):
            if "kueue" in processes.children:
                processes.stop("kueue")
            settings = {
                "namespace": kueue.namespace,
                "integrations": {"frameworks": ["batch/job", "jobset.x-k8s.io/jobset", "pod"]},
                # That server would listen on every address.
                "featureGates": {"VisibilityOnDemand": False, **gates},
            }
            processes.launch(kueue.component(binaries, "v1beta2", **settings))
            kueue.mount(eventually(lambda: processes.check() or kueue.secret(), timeout_s=120, interval_s=1))
            processes.wait_for("kueue")

        kueue.install()
        processes.wait_for("jobset")
        yield start_kueue
        processes.check()


class _Project:
    def __init__(self, name, kubeconfig, directory, stack):
        self.name, self.namespace, self.service = name, f"{name}-system", f"{name}-webhook-service"
        self._kubeconfig, self._kubectl = kubeconfig, Kubectl(kubeconfig)
        self._webhook_port, self._health_port = (stack.enter_context(reserved_port()) for _ in range(2))
        self._directory = directory / name
        self._directory.mkdir()

    def install(self, **client_config):
        """As the project's instructions do, but its webhooks' Service is a name for loopback."""
        rendered = yaml.load_all(
            self._kubectl("kustomize", self._module() / "config/default"), yaml.CSafeLoader
        )
        objects = [each for each in rendered if each["kind"] in _INSTALLED_KINDS]
        for client in (client for each in objects for client in _webhook_clients(each)):
            client["service"]["port"] = self._webhook_port
            client.update(client_config)
        alias = {"type": "ExternalName", "externalName": "localhost"}
        objects.append(obj("Service", self.service, namespace=self.namespace, spec=alias))
        self._kubectl("apply", "--server-side", "-f", "-", stdin="\n".join(map(json.dumps, objects)))

    def secret(self):
        """The certificates that the controller has made for itself, or nothing yet."""
        secret = self._kubectl.get("secret", f"{self.name}-webhook-server-cert", "-n", self.namespace)
        return {name: base64.b64decode(content) for name, content in secret.get("data", {}).items()}

    def mount(self, files):
        """The controller waits for tls.crt, so that comes last."""
        for name in ("tls.key", "tls.crt"):
            (self._directory / name).write_bytes(files[name])

    def component(self, binaries, version, **settings):
        config = {
            "apiVersion": f"config.{self.name}.x-k8s.io/{version}",
            "kind": "Configuration",
            "health": {"healthProbeBindAddress": f"{LOOPBACK}:{self._health_port}"},
            "metrics": {"bindAddress": "0"},
            "webhook": {"host": LOOPBACK, "port": self._webhook_port, "certDir": str(self._directory)},
            "leaderElection": {"leaderElect": False},
            **settings,
        }
        path = self._directory / "config.json"
        path.write_text(json.dumps(config))
        command = [binaries / self.name, f"--config={path}", f"--kubeconfig={self._kubeconfig}"]
        return Component(self.name, command, is_ready=readyz(f"http://{LOOPBACK}:{self._health_port}"))

    def _module(self):
        go = subprocess.check_output([sys.executable, _HERE.parent / "conformance/toolchain.py"], text=True)
        command = [go.strip(), "mod", "download", "-json", f"sigs.k8s.io/{self.name}"]
        return Path(json.loads(subprocess.check_output(command, cwd=_HERE / self.name))["Dir"])


def _webhook_clients(item):
    conversion = item.get("spec", {}).get("conversion", {}).get("webhook")
    return [webhook["clientConfig"] for webhook in ([conversion] if conversion else item.get("webhooks", []))]
