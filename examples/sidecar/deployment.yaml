# An application with no key, no TLS and no client library. Its namespace needs a SwitchSecret called
# shop, and a Route from app:shop. After the steps that Helm prints: kubectl apply -n turnout -f deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels:
        app: shop
        turnout.dev/sidecar: shop # the SwitchSecret
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: shop
          image: busybox:1.37
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          command:
            - sh
            - -c
            - |
              trap exit TERM
              n=0
              while sleep 0.1; do
                n=$((n + 1))
                wget -q -O /dev/null --post-data "order $n" http://localhost:8880/v1/publish/app:shop \
                  && echo "order $n" || echo "failed $n"
              done
