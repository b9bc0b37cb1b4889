# Each variant adds serveConfigV2 and the workers' resources.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: outrider
spec:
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
        spec:
          securityContext: &not-root
            runAsNonRoot: true
            runAsUser: 1000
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
                - {name: HF_HOME, value: /models}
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
                httpGet: {path: /api/local_raylet_healthz, port: 52365}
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
        rayStartParams: {resources: '"{\"target\": 1}"'} # one for each rank that the pod can hold
        template: &worker
          metadata: *labelled
          spec:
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
        rayStartParams: {resources: '"{\"draft\": 1}"'}
        template: *worker
