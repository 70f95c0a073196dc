# Has the scheduler make offers to a parent. Name it under `components` in deploy/scheduler or deploy/shards.
# docs/operating/offers.md says how to make the Secret.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml]
patches:
  - path: deployment.yaml
