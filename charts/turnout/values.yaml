# One image holds the operator and the switch. Build it from the Dockerfile and name it here.
image:
  repository: turnout
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# For switch pods, the Secrets must also exist in each Switch's namespace.
imagePullSecrets: []

# The namespaces that the operator looks after. Empty means all; a list gives it Roles in those alone.
watchNamespaces: []
clusterDomain: cluster.local

crds:
  # They upgrade with the chart and stay when it is uninstalled. Set false if you apply crds/ yourself.
  install: true

# The operator keeps a Switch named default, with this spec, in these namespaces.
defaultSwitch:
  enabled: true
  # Empty means the release's namespace.
  namespaces: []
  spec: {}

# For every switch pod.
switches:
  # Unless its Switch sets resources.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  # On OpenShift, set runAsUser, runAsGroup and fsGroup to null.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  # Renewed after two thirds of this, with no restart.
  certificateLifetime: 2160h

# The sidecar that a pod gets with the label turnout.dev/sidecar.
sidecar:
  # The webhook that adds it needs one cluster-wide grant: to patch its own configuration.
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 512Mi}

networkPolicy:
  # Who may read a switch's metrics port, unless its Switch sets metrics.scrapers.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Where a switch may look names up. Add a rule for NodeLocal DNSCache or OpenShift's DNS.
  dns:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}

operator:
  # One leads; the others stand by.
  replicas: 2
  # How long a standby waits for a leader that has gone silent.
  leaseDuration: 15s
  # How often every object is read again. Changes are seen at once regardless.
  resyncInterval: 10m
  # A tracing filter, such as info or turnout_operator=debug.
  logLevel: info
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 512Mi}
  podSecurityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

rbac:
  # Lets the built-in view role read Turnout's resources, and edit and admin change them.
  aggregate: true

# All but the dashboards need the Prometheus Operator's CRDs.
monitoring:
  # A ServiceMonitor for the operator.
  serviceMonitor:
    enabled: false
  # A PodMonitor for every switch.
  podMonitor:
    enabled: false
  # Alerts. They expect the labels that the two monitors give.
  prometheusRule:
    enabled: false
  # Added to these three, for your Prometheus's selectors.
  labels: {}
  interval: 30s
  # Grafana dashboards, as ConfigMaps with the labels that Grafana's sidecar looks for.
  dashboards:
    enabled: true
    labels: {grafana_dashboard: "1"}
