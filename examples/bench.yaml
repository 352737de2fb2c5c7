# The Route that `turnout bench` needs:
#   turnout serve -f examples/bench.yaml
#   turnout bench --size 128 --count 1000000 --window 2000
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: bench}
spec:
  sources: ["app:bench-in"]
  destinations: ["app:bench-out"]
