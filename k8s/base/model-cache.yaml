apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: outrider-models
spec:
  accessModes: [ReadWriteMany] # every pod mounts it, so a model is downloaded once
  resources:
    requests: {storage: 20Gi}
