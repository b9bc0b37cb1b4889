apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rayservice.yaml, model-cache.yaml, network-policy.yaml]
