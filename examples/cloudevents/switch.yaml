# CloudEvents of one type go to a Service, which outside a cluster is a host. In this directory:
#
#   pip install cloudevents==2.2.0
#   turnout serve -f switch.yaml &
#   python3 round_trip.py http://127.0.0.1:8880 9001
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: orders}
spec:
  sources: ["app:shop"]
  destinations: ["service:localhost:9001/events"]
  when: 'kind == "org.example.order.placed" && headers["ce-subject"].startsWith("eu/")'
