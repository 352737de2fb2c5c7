# Alerts become signed HTTP requests, and wait while the receiver is away. In this directory:
#
#   pip install standardwebhooks
#   turnout serve -f switch.yaml &
#   turnout send app:monitor "disk is full"
#   SIGNING_KEY=whsec_YW4gZXhhbXBsZTogbWFrZSB5b3VyIG93biBrZXk= python3 receiver.py 9000
apiVersion: turnout.dev/v1alpha1
kind: Switch
metadata: {name: default}
spec:
  transports:
    - name: hooks
      http:
        endpoints:
          pager: {url: "http://127.0.0.1:9000/alerts", secretName: pager}
---
apiVersion: v1
kind: Secret
metadata: {name: pager}
stringData:
  # Make your own: echo "whsec_$(head -c 32 /dev/urandom | base64)"
  signingKey: whsec_YW4gZXhhbXBsZTogbWFrZSB5b3VyIG93biBrZXk=
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: alerts}
spec:
  sources: ["app:monitor"]
  destinations: ["hooks:pager"]
