# Makes a cluster a cell. It gives the parent an account, and confines that account to the namespaces that
# the parent made and those that have the label cells.meganode/offered=true, whatever code the parent runs.
# The policies come before the rights, since without them the parent could bind its role in any namespace.
apiVersion: v1
kind: Namespace
metadata:
  name: meganode-cells
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meganode-parent
  namespace: meganode-cells
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: meganode-parent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE, DELETE], apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"]}
  matchConditions:
    - name: from-the-parent
      expression: request.userInfo.username == 'system:serviceaccount:meganode-cells:meganode-parent'
  variables:
    - name: kind
      expression: request.kind.kind
    - name: target
      expression: "request.operation == 'DELETE' ? oldObject : object"
    - name: labels
      expression: variables.target.metadata.?labels.orValue({})
    - name: parent
      expression: variables.labels[?'cells.meganode/parent'].orValue('')
    - name: space
      expression: "variables.kind == 'Namespace' ? variables.target.metadata.name : request.namespace"
    # Whether the request puts something into a namespace.
    - name: writes
      expression: request.operation != 'DELETE' && variables.kind != 'Namespace'
  validations:
    - expression: >-
        !variables.space.startsWith('kube-') && !(variables.space in ['meganode-cells', 'meganode-scheduler'])
      message: the parent may not write in a system namespace
    - expression: variables.parent != '' && 'cells.meganode/source-uid' in variables.labels
      message: the parent may touch only objects with its labels
    - expression: >-
        request.operation != 'UPDATE' ||
        oldObject.metadata.?labels[?'cells.meganode/parent'].orValue('') == variables.parent
      message: the parent may not adopt an object that it did not make
    - expression: >-
        !variables.writes || (has(namespaceObject.metadata.labels) && (
          namespaceObject.metadata.labels[?'cells.meganode/parent'].orValue('') == variables.parent ||
          namespaceObject.metadata.labels[?'cells.meganode/offered'].orValue('') == 'true'))
      message: the parent did not make this namespace, and it lacks the label cells.meganode/offered=true
    # A namespace's labels and annotations choose which admission applies in it, as Pod Security's do.
    - expression: >-
        variables.kind != 'Namespace' || request.operation == 'DELETE' || (
          size(object.metadata.?annotations.orValue({})) == 0 &&
          variables.labels.all(key, key in
            ['kubernetes.io/metadata.name', 'cells.meganode/parent', 'cells.meganode/source-uid']))
      message: the parent may give a namespace no labels but its own, and no annotations
    - expression: variables.kind != 'Namespace' || !('cells.meganode/offered' in variables.labels)
      message: the parent may not delete a namespace that was offered to it
    - expression: >-
        !variables.writes || variables.kind != 'Secret' ||
        object.?type.orValue('') != 'kubernetes.io/service-account-token'
      message: the parent may not ask for a service account's token
    - expression: >-
        request.operation != 'CREATE' || variables.kind != 'Pod' || object.spec.?nodeName.orValue('') == ''
      message: the parent may not choose a pod's node
    - expression: >-
        !variables.writes || variables.kind != 'RoleBinding' || (
          object.roleRef.kind == 'ClusterRole' &&
          object.subjects.all(subject, subject.kind == 'ServiceAccount' &&
            subject.name == 'meganode-parent' && subject.namespace == 'meganode-cells') &&
          (object.roleRef.name == 'meganode-parent-writer' || (
            object.roleRef.name == 'meganode-parent-inspector' &&
            'cells.meganode/parent' in namespaceObject.metadata.labels)))
      message: the parent may bind only its own roles, and only to itself
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: meganode-parent
spec:
  policyName: meganode-parent
  validationActions: [Deny]
---
# Bound by the parent in each namespace that it uses. It can read no Secret in any other.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meganode-parent-writer
rules:
  - apiGroups: [""]
    resources: [configmaps, secrets, services, serviceaccounts, pods]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [apps, batch]
    resources: [deployments, jobs]
    verbs: [get, create, update, delete]
---
# Bound in each namespace that the parent made, to see that deleting it would lose nothing of others'.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meganode-parent-inspector
rules:
  - apiGroups: ["*"]
    resources: ["*"]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meganode-parent
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch, create, delete]
  # It watches by label, to which RBAC cannot hold it.
  - apiGroups: [""]
    resources: [configmaps, services, serviceaccounts, pods]
    verbs: [list, watch]
  - apiGroups: [apps, batch]
    resources: [deployments, jobs]
    verbs: [list, watch]
  # For `cells status` and `cells upgrade`.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [meganode-parent-writer, meganode-parent-inspector]
    verbs: [bind]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: meganode-parent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: meganode-parent}
subjects:
  - {kind: ServiceAccount, name: meganode-parent, namespace: meganode-cells}
---
# The parent learns from this ConfigMap that the cell is a parent too.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: meganode-parent
  namespace: meganode-cells
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [parent-identity]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: meganode-parent
  namespace: meganode-cells
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: meganode-parent}
subjects:
  - {kind: ServiceAccount, name: meganode-parent, namespace: meganode-cells}
