# Each variant adds serveConfigV2 and the workers' resources.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: outrider
spec:
  # A changed pod starts a second cluster. docs/kubernetes.md has the way for when there is no room for two.
  upgradeStrategy: {type: NewCluster}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: outrider}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # no model runs here
      template:
        metadata: &labelled
          labels: {app: outrider}
          annotations: # or a node autoscaler evicts them to pack its nodes more tightly
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          enableServiceLinks: false # a Service named vllm would set VLLM_PORT to a URL
          securityContext: &not-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          terminationGracePeriodSeconds: 60
          volumes: &volumes
            - {name: models, persistentVolumeClaim: {claimName: outrider-models}}
            - {name: shared-memory, emptyDir: {medium: Memory}}
          containers:
            - name: ray-head
              image: outrider
              securityContext: *unprivileged
              env: &environment
                # Not HF_HOME, which would put the hub client's scratch files on the shared volume too.
                - {name: HF_HUB_CACHE, value: /models/hub}
                # How long Ray lives on after SIGTERM: longer than our 30 s drain, and within the grace period.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "40"}
                # Bounds what Serve's proxy holds for slow clients, and puts it under Outrider's watchdog, which
                # tells a busy proxy from a stalled one. Serve's own check then need only notice that it has ended.
                - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: "app.http.proxy:middleware"}
                - {name: RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S, value: "600"}
                - {name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S, value: "2"}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: outrider, key: hub-token, optional: true}}
                - name: OUTRIDER_API_KEY
                  valueFrom: {secretKeyRef: {name: outrider, key: api-key}}
              volumeMounts: &mounts
                - {name: models, mountPath: /models}
                - {name: shared-memory, mountPath: /dev/shm}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
              # Not /health: the operator deploys the application only to a head that is ready.
              readinessProbe:
                httpGet: {path: /api/gcs_healthz, port: 8265}
                periodSeconds: 5
                timeoutSeconds: 5
              livenessProbe: &node-alive
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 60
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
    # Workers keep the operator's readiness probe, which holds pods with no HTTP proxy out of the Service.
    workerGroupSpecs:
      - groupName: target
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        # Not in rayStartParams, where escaped JSON keeps the operator from counting the pod's GPUs.
        resources: {target: "1"} # one for each rank that the pod can hold
        rayStartParams: {}
        template: &worker
          metadata: *labelled
          spec:
            enableServiceLinks: false
            securityContext: *not-root
            terminationGracePeriodSeconds: 60
            volumes: *volumes
            containers:
              - name: ray-worker
                image: outrider
                securityContext: *unprivileged
                env: *environment
                volumeMounts: *mounts
                livenessProbe: *node-alive
      - groupName: draft
        replicas: 1
        minReplicas: 1
        maxReplicas: 2 # a new draft loads beside the old one
        resources: {draft: "1"}
        rayStartParams: {}
        template: *worker
