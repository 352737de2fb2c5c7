# The side that is dialled. It needs no transport: to it, the east switch is one more client.
#
#   turnout serve -f examples/link/west.yaml --data-dir west
apiVersion: turnout.dev/v1alpha1
kind: SwitchSecret
metadata: {name: east} # may act as app:east and app:east/*
---
apiVersion: turnout.dev/v1alpha1
kind: SwitchSecret
metadata: {name: warehouse}
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: orders}
spec:
  sources: ["app:east/orders"]
  destinations: ["app:warehouse"]
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: parcels}
spec:
  sources: ["app:warehouse"]
  destinations: ["app:east/parcels"]
---
# In a cluster, leave these two out: the operator generates the keys.
apiVersion: v1
kind: Secret
metadata: {name: east-turnout}
stringData: {keys: example-east-key-make-your-own-please}
---
apiVersion: v1
kind: Secret
metadata: {name: warehouse-turnout}
stringData: {keys: example-warehouse-key-make-your-own}
