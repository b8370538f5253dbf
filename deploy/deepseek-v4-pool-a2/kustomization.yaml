# Written by `ascend-kv deploy`. Change the topology file, not this one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: default
resources:
- kubernetes.yaml
secretGenerator:
- name: deepseek-v4
  files:
  - secret
  options:
    disableNameSuffixHash: true
