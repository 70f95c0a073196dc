apiVersion: v1
kind: ServiceAccount
metadata:
  name: meganode-scheduler
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meganode-scheduler
rules:
  # What decisions depend on.
  - apiGroups: [""]
    resources: [namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods, replicationcontrollers, services]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [replicasets, statefulsets]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
    verbs: [list, watch]
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [list, watch]
  # Gangs. Without these rules no group gets a status, and gangs declared by Kubernetes' PodGroups,
  # Jobs or DaemonSets are scheduled pod by pod.
  - apiGroups: [kueue.x-k8s.io]
    resources: [topologies]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io]
    resources: [podgroups/status]
    verbs: [update]
  # Volcano's PodGroup has no status subresource.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [update]
  - apiGroups: [scheduling.k8s.io]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  # With --offers-address, giving a parent's template the defaults that its pods would get.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list]
  # Binding, and saying why not.
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [update]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # Preempting, moving a gang, and undoing one that could not be bound in full.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, delete]
  # Binding wait-for-first-consumer claims, and checking that the volume reaches the node.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  # Allocating devices. Without these rules, only the pods that claim devices wait.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaims, resourceslices]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/binding, resourceclaims/status]
    verbs: [update]
  # The scheduler creates and deletes only the claims for extended resources.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, update, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: meganode-scheduler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: meganode-scheduler
subjects:
  - kind: ServiceAccount
    name: meganode-scheduler
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: meganode-scheduler
  namespace: kube-system
rules:
  # RBAC cannot limit `create` to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # The Lease is named after the scheduler. As default-scheduler it is kube-scheduler: add that here.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [meganode]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: meganode-scheduler
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: meganode-scheduler
subjects:
  - kind: ServiceAccount
    name: meganode-scheduler
    namespace: kube-system
