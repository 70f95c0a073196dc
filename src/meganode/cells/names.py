"""The names that a parent and its cells agree on. They are stored in clusters, so none may change."""

# In the parent it holds the ClusterProfiles and their Secrets, and in a cell the parent's ServiceAccount.
NAMESPACE = "meganode-cells"
CONTROLLER = "meganode-cells"
PREFIX = "cells.meganode/"

# Labels on every copy: the parent's identity, and the UID of the object there that the copy stands for.
PARENT = PREFIX + "parent"
SOURCE_UID = PREFIX + "source-uid"
# Annotations on a copy. A copy of a ConfigMap or another dependent has no WORKLOAD.
WORKLOAD = PREFIX + "workload"  # KIND/NAME, in the parent
HASH = PREFIX + "hash"  # of what the parent last wrote
KEYS = PREFIX + "keys"  # the labels and annotations that it wrote, to tell them from the cell's own
EARLIER_NEEDS = PREFIX + "earlier-needs"  # the dependents of pods that a rollout has yet to replace

# An annotation on a workload: a label selector for the cells that it may use.
CELL_SELECTOR = PREFIX + "cell-selector"

# Annotations of Jobs and their pods: see jobs/attempt.py.
ATTEMPT = PREFIX + "attempt"  # on a Job in the parent: the record of its current attempt
ATTEMPT_ID = PREFIX + "attempt-id"  # on a Job's copy
PART_OF = PREFIX + "part-of"  # on a copy that is part of a gang, for a cell that is a parent
SHARE = PREFIX + "share"  # on a gang's pod: the indexes that its cell runs

# Annotations by which a user steers a Deployment, besides CELL_SELECTOR.
WEIGHTS = PREFIX + "weights"
MAX_SHARE = PREFIX + "max-share"
REBALANCE = PREFIX + "rebalance"
BAKE_TIME = PREFIX + "bake-time"
# The annotation that shows a Deployment's shares, as CELL=N,...
SHARES = PREFIX + "shares"
# The hash of a Deployment's template: an annotation on a copy, and a label on a ReplicaSet in the parent.
TEMPLATE = PREFIX + "template"

# The label, "true", by which a cell's operator lets the parent use a namespace that it did not make.
OFFERED = PREFIX + "offered"

# Annotations on a ClusterProfile, "true" when they hold. A cordoned cell gets no new work.
CORDONED = PREFIX + "cordoned"
DRAINING = PREFIX + "draining"
# An annotation on a ClusterProfile: the CIDRs of the cell's pods, separated by commas.
POD_RANGES = PREFIX + "pod-ranges"
# A property of a ClusterProfile, "true" if the cell has cells of its own.
IS_PARENT = PREFIX + "is-parent"

# The ConfigMap in which a parent keeps its identity, under the key `id`.
IDENTITY = f"{NAMESPACE}/parent-identity"

# The keys of a cell's Secret, which has the name of its ClusterProfile.
KUBECONFIG_KEY = "kubeconfig"
STORE_KEY = "store"
STORE_TLS_KEYS = ("store.crt", "store.key", "store-ca.crt")
OFFERS_URL_KEY = "offers-url"
OFFERS_CA_KEY = "offers-ca.crt"
OFFERS_CERTIFICATE_KEY = "offers.crt"
OFFERS_PRIVATE_KEY = "offers.key"

# The parent's ServiceAccount in a cell.
PARENT_ACCOUNT = "meganode-parent"


def is_system_namespace(name: str) -> bool:
    """Nothing is copied out of these, or into them."""
    return name.startswith("kube-") or name in (NAMESPACE, "meganode-scheduler")
