# A plugin on RelayFabric's SDK, launched by the switch. In this directory:
#
#   pip install relayfabric-sdk==0.4.2
#   turnout serve -f switch.yaml &
#   turnout send app:desk "river is rising"       # becomes a file in messages/notes/out
#   echo "bridge is closed" > ada.txt && mv ada.txt messages/notes/in
#   turnout recv app:desk --count 1
apiVersion: turnout.dev/v1alpha1
kind: Switch
metadata: {name: default}
spec:
  transports:
    - name: folder
      plugin:
        command: [python3, -m, folder]
        config: {directory: messages, endpoints: [notes]}
        ping: true
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: notes}
spec:
  sources: ["app:desk", "folder:notes"]
  destinations: ["app:desk", "folder:notes"]
