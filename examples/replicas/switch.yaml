# Give this file to each `turnout serve`, with a data directory and ports of its own.
apiVersion: turnout.dev/v1alpha1
kind: Switch
metadata: {name: default}
spec:
  replicas: 3
  store:
    jetstream:
      urls: ["nats://127.0.0.1:4222", "nats://127.0.0.1:4223", "nats://127.0.0.1:4224"]
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: orders}
spec:
  sources: ["app:shop"]
  destinations: ["app:billing"]
