# Makes a cluster a parent. Apply it to a control plane that has no nodes and no workload controllers.
apiVersion: v1
kind: Namespace
metadata:
  name: meganode-cells
---
# The fields of SIG Multicluster's ClusterProfile that meganode uses. Theirs may be installed instead.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterprofiles.multicluster.x-k8s.io
spec:
  group: multicluster.x-k8s.io
  scope: Namespaced
  names: {kind: ClusterProfile, listKind: ClusterProfileList, plural: clusterprofiles, singular: clusterprofile}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: '.status.conditions[?(@.type=="ControlPlaneHealthy")].reason'}
        - {name: Version, type: string, jsonPath: .status.version.kubernetes}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Problem, type: string, jsonPath: '.status.conditions[?(@.type=="ControlPlaneHealthy")].message'}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [clusterManager]
              properties:
                displayName: {type: string}
                clusterManager:
                  type: object
                  required: [name]
                  properties:
                    name: {type: string}
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: a profile's manager cannot change}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                conditions:
                  type: array
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64}
                version:
                  type: object
                  properties:
                    kubernetes: {type: string}
                properties:
                  type: array
                  items:
                    type: object
                    required: [name, value]
                    properties:
                      name: {type: string, minLength: 1, maxLength: 253}
                      value: {type: string, minLength: 1, maxLength: 1024}
                      lastObservedTime: {type: string, format: date-time}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meganode-cells
  namespace: meganode-cells
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meganode-cells
rules:
  # Workloads. A Job is annotated with its attempt, and deleted when its time to live is over.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, update, delete]
  - apiGroups: [apps, batch]
    resources: [deployments/status, jobs/status]
    verbs: [update]
  # A Deployment's revisions.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get, list, watch, create, update, delete]
  # What follows a workload.
  - apiGroups: [""]
    resources: [namespaces, configmaps, secrets, services, serviceaccounts]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [get, list, watch]
  # What does not belong in a parent, to warn of it.
  - {apiGroups: [""], resources: [nodes, pods, replicationcontrollers, persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [statefulsets, daemonsets], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies, ingresses], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [list, watch]}
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: meganode-cells
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: meganode-cells}
subjects:
  - {kind: ServiceAccount, name: meganode-cells, namespace: meganode-cells}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: meganode-cells
  namespace: meganode-cells
rules:
  - apiGroups: [multicluster.x-k8s.io]
    resources: [clusterprofiles]
    verbs: [get, list, watch]
  - apiGroups: [multicluster.x-k8s.io]
    resources: [clusterprofiles/status]
    verbs: [update]
  # Leader election. RBAC cannot limit `create` to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [meganode-cells]
    verbs: [get, update]
  # The parent's identity.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  # The workloads of no pods that show whether workload controllers run.
  - apiGroups: [apps, batch]
    resources: [deployments, jobs]
    verbs: [create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: meganode-cells
  namespace: meganode-cells
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: meganode-cells}
subjects:
  - {kind: ServiceAccount, name: meganode-cells, namespace: meganode-cells}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: meganode-cells-unsupported
spec:
  matchConstraints:
    resourceRules:
      - operations: [CREATE]
        apiGroups: ["", apps, batch, networking.k8s.io, resource.k8s.io]
        apiVersions: ["*"]
        resources:
          - statefulsets
          - daemonsets
          - cronjobs
          - replicasets
          - replicationcontrollers
          - pods
          - persistentvolumeclaims
          - resourceclaims
          - resourceclaimtemplates
          - networkpolicies
          - nodes
  validations:
    # A Deployment's ReplicaSets are its revisions, which `kubectl rollout undo` reads.
    - expression: >-
        request.kind.kind == 'ReplicaSet' &&
        object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'Deployment')
      messageExpression: >-
        request.kind.kind + ' is not supported across cells. This cluster is a parent, which runs ' +
        'Deployments and Jobs in its cells. Apply this object to a cell itself.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: meganode-cells-unsupported
spec:
  policyName: meganode-cells-unsupported
  validationActions: [Deny]
---
# Many charts have these, and their pods run without them. So they are let in, with a warning.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: meganode-cells-ignored
spec:
  matchConstraints:
    resourceRules:
      - operations: [CREATE]
        apiGroups: [autoscaling, policy, networking.k8s.io]
        apiVersions: ["*"]
        resources: [horizontalpodautoscalers, poddisruptionbudgets, ingresses]
  validations:
    - expression: "false"
      messageExpression: request.kind.kind + ' is not supported across cells, so no cell gets this object.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: meganode-cells-ignored
spec:
  policyName: meganode-cells-ignored
  validationActions: [Warn]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: meganode-cells-workloads
spec:
  matchConstraints:
    resourceRules:
      - operations: [CREATE, UPDATE]
        apiGroups: [apps, batch]
        apiVersions: [v1]
        resources: [deployments, jobs]
  matchConditions:
    - name: not-from-cells-serve
      expression: request.userInfo.username != 'system:serviceaccount:meganode-cells:meganode-cells'
  validations:
    - expression: >-
        !request.namespace.startsWith('kube-') && !(request.namespace in ['meganode-cells', 'meganode-scheduler'])
      message: nothing in a system namespace is copied to a cell, so this will not run.
    - expression: >-
        size(object.spec.template.spec.?resourceClaims.orValue([])) == 0 &&
        object.spec.template.spec.?volumes.orValue([]).all(volume, !has(volume.persistentVolumeClaim))
      message: claims are not supported across cells, so pods that use one will not run.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: meganode-cells-workloads
spec:
  policyName: meganode-cells-workloads
  validationActions: [Warn]
