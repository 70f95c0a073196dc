"""deploy/offers, as kubectl builds it into each of the scheduler's directories."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.cli import refusal
from tests.support.kube.cluster import Kubectl

DEPLOY = Path(__file__).parents[3] / "deploy"


@pytest.mark.parametrize("base", ["scheduler", "shards"])
def test_the_service_leads_to_the_offers_port(base, tmp_path):
    directory = shutil.copytree(DEPLOY, tmp_path / "deploy") / base
    with (directory / "kustomization.yaml").open("a") as kustomization:
        kustomization.write("components: [../offers]\n")
    built = {
        one["kind"]: one for one in yaml.safe_load_all(Kubectl(tmp_path / "none")("kustomize", directory))
    }
    service, deployment = built["Service"], built["Deployment"]
    template = deployment["spec"]["template"]
    [container], [port] = template["spec"]["containers"], service["spec"]["ports"]

    assert service["metadata"]["namespace"] == deployment["metadata"]["namespace"]
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    flags = dict(word.split("=") for word in [*container["command"][2:], *container["args"]])
    numbers = {one["name"]: one["containerPort"] for one in container["ports"]}
    assert flags["--offers-address"] == f"$(POD_IP):{numbers[port['targetPort']]}"
    addresses = [value for flag, value in flags.items() if flag.endswith("-address")]
    assert len(set(addresses)) == len(addresses) == len(numbers)
    mounted = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert {str(Path(value).parent) for flag, value in flags.items() if flag.endswith("-file")} <= mounted
    # The scheduler knows the flags, and gets as far as their files.
    given = [word.replace("$(POD_IP)", "127.0.0.1") for word in container["args"]]
    assert "/etc/meganode-offers/" in refusal("scheduler", f"--kubeconfig={tmp_path / 'none'}", *given)
