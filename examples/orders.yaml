# Whatever the shop publishes goes to both billing and shipping.
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: orders}
spec:
  sources: ["app:shop"]
  destinations: ["app:billing", "app:shipping"]
