# Two groups of EDRI applications with a key each. Events may go from shop to warehouse, and not back.
#
#   turnout serve -f examples/edri/switch.yaml
#   EDRI_SWITCH_SECRET=example-warehouse-key-make-your-own python examples/edri/app.py warehouse
#   EDRI_SWITCH_SECRET=example-shop-key-make-your-own-please python examples/edri/app.py shop
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {name: shop-to-warehouse}
spec:
  sources: ["edri:shop"]
  destinations: ["edri:warehouse"]
---
apiVersion: turnout.dev/v1alpha1
kind: SwitchSecret
metadata: {name: shop}
---
apiVersion: turnout.dev/v1alpha1
kind: SwitchSecret
metadata: {name: warehouse}
---
# In a cluster, leave these two out: the operator generates the keys.
apiVersion: v1
kind: Secret
metadata: {name: shop-turnout}
stringData: {keys: example-shop-key-make-your-own-please}
---
apiVersion: v1
kind: Secret
metadata: {name: warehouse-turnout}
stringData: {keys: example-warehouse-key-make-your-own}
