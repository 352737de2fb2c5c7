# A Job that publishes and exits. With the outbox it can do so while the switch is away; without the
# annotation and the claim, each request waits for the switch. Its namespace needs a SwitchSecret called shop.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: stocktake}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: batch/v1
kind: Job
metadata: {name: stocktake}
spec:
  template:
    metadata:
      labels: {turnout.dev/sidecar: shop}
      annotations: {turnout.dev/outbox: outbox} # a volume of this pod
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - name: outbox
          persistentVolumeClaim: {claimName: stocktake}
      containers:
        - name: stocktake
          image: busybox:1.37
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          command:
            - sh
            - -ec
            - |
              for shelf in 1 2 3; do
                wget -q -O - --post-data "shelf $shelf" http://localhost:8880/v1/publish/app:shop
              done
