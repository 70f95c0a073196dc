"""Short builders for what users apply to a parent, as JSON."""

from tests.support.scheduler.scheduling import obj

IMAGE = "example.com/app:1"


def template(name, image=IMAGE, cpu=1, config_map=None, **spec):
    container = {"name": "main", "image": image, "resources": {"requests": {"cpu": str(cpu)}}}
    if config_map:
        container["envFrom"] = [{"configMapRef": {"name": config_map}}]
    return {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container], **spec}}


def deployment(name, replicas, *, namespace="default", annotations=None, spec=None, **pod):
    """`spec` adds to the Deployment's spec, and the other options go to `template`."""
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": name}},
        "template": template(name, **pod),
        **(spec or {}),
    }
    return obj(
        "Deployment", name, api_version="apps/v1", namespace=namespace, annotations=annotations, spec=spec
    )


def gang(name, size, *, namespace="default", annotations=None, spec=None, **pod):
    """An Indexed Job that runs all its pods at once."""
    spec = {
        "completionMode": "Indexed",
        "completions": size,
        "parallelism": size,
        "template": template(name, restartPolicy="Never", **pod),
        **(spec or {}),
    }
    return obj("Job", name, api_version="batch/v1", namespace=namespace, annotations=annotations, spec=spec)


def config_map(name, namespace="default", **data):
    return obj("ConfigMap", name, namespace=namespace, data=data)


def namespace(name, labels=None):
    return obj("Namespace", name, labels=labels)
