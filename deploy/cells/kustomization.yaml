apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml]
images:
  - name: meganode
    newName: registry.example.com/meganode
    newTag: 0.1.0
