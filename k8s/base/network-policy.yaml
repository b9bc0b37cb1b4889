# Whoever reaches Ray's own ports can run code, so only the cluster itself and its operator may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outrider
spec:
  podSelector:
    matchLabels: {app: outrider}
  policyTypes: [Ingress]
  ingress:
    # The wire that the rounds run on. The next rule covers it, but is the one to narrow.
    - from:
        - podSelector:
            matchLabels: {app: outrider}
      ports: [{port: 29600, endPort: 29855}]
    # Ray and the ranks' collectives, whose ports vary.
    - from:
        - podSelector:
            matchLabels: {app: outrider}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}, {port: 8000}]
    # Clients and Prometheus: this namespace, and those that are labelled.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {outrider-client: "true"}
      ports: [{port: 8000}]
