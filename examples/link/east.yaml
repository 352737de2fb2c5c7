# The side that dials. Orders go west, and news of parcels comes back on the same connection.
# Start west.yaml first. On one machine, this switch needs other ports:
#
#   turnout serve -f examples/link/east.yaml --data-dir east \
#     --http-port 9880 --link-port 9900 --status-port 9898 --edri-port 9899 --edri-other-port 9896
#   turnout send app:shop 'order 17' --server localhost:9900
apiVersion: turnout.dev/v1alpha1
kind: Switch
metadata: {name: default}
spec:
  transports:
    - name: west
      link: {address: "localhost:8900", secretName: west-key}
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: orders}
spec:
  sources: ["app:shop"]
  destinations: ["west:east/orders"] # app:east/orders over there
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: parcels}
spec:
  sources: ["west:east/parcels"]
  destinations: ["app:shop"]
---
# A copy of the west switch's Secret east-turnout. Off loopback it needs ca.crt too.
apiVersion: v1
kind: Secret
metadata: {name: west-key}
stringData: {keys: example-east-key-make-your-own-please}
