# Readings from MQTT sensors go to an application, and its commands go to a topic. In this directory:
#
#   mosquitto -p 1883 &
#   turnout serve -f switch.yaml &
#   mosquitto_pub -q 1 -t sensors/cellar -m 11.5
#   turnout recv app:plant --count 1
#   mosquitto_sub -q 1 -t valves/main -C 1 &
#   turnout send app:plant close
apiVersion: turnout.dev/v1alpha1
kind: Switch
metadata: {name: default}
spec:
  transports:
    - name: mqtt
      mqtt: {url: "mqtt://127.0.0.1:1883"}
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: readings}
spec:
  sources: ["mqtt:sensors/*"]
  destinations: ["app:plant"]
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: commands}
spec:
  sources: ["app:plant"]
  destinations: ["mqtt:valves/main"]
