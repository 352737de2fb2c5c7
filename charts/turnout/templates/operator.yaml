{{- $operator := .Values.operator }}
{{- $pods := dict
  "image" (include "turnout.image" .)
  "imagePullPolicy" .Values.image.pullPolicy
  "imagePullSecrets" .Values.imagePullSecrets
  "resources" (.Values.switches.resources | default dict)
  "securityContext" (.Values.switches.podSecurityContext | default dict) }}
{{- $self := dict
  "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace))
  "podSelector" (dict "matchLabels" (include "turnout.operatorSelector" . | fromYaml)) }}
{{- $network := dict
  "operator" (list $self)
  "scrapers" (.Values.networkPolicy.scrapers | default list)
  "dns" (.Values.networkPolicy.dns | default list) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "turnout.metadata" . | nindent 2 }}
spec:
  replicas: {{ $operator.replicas }}
  selector:
    matchLabels:
      {{- include "turnout.operatorSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "turnout.labels" . | fromYaml) $operator.podLabels | toYaml | nindent 8 }}
      {{- with $operator.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "turnout.operator" . }}
      enableServiceLinks: false
      securityContext: {{ toJson $operator.podSecurityContext }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $operator $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "turnout.operatorSelector" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "turnout.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [turnout-operator, run]
          args:
            - --lease={{ include "turnout.operator" . }}
            - --lease-duration={{ $operator.leaseDuration }}
            - --resync-interval={{ $operator.resyncInterval }}
            - --cluster-domain={{ .Values.clusterDomain }}
            - --certificate-lifetime={{ .Values.switches.certificateLifetime }}
            - {{ print "--pods=" (toJson $pods) | quote }}
            - {{ print "--network-policy=" (toJson $network) | quote }}
            {{- if .Values.sidecar.enabled }}
            - --webhook={{ include "turnout.webhookConfiguration" . }}
            - --webhook-service={{ include "turnout.webhook" . }}
            - {{ print "--sidecar-resources=" (toJson (.Values.sidecar.resources | default dict)) | quote }}
            {{- end }}
            {{- with .Values.watchNamespaces }}
            - --namespaces={{ join "," . }}
            {{- end }}
            {{- with include "turnout.defaultNamespaces" . }}
            - --default-switch-namespaces={{ . }}
            {{- /* Kubernetes expands $(NAME) in arguments, and takes $$ for $. */}}
            - {{ print "--default-switch=" (toJson $.Values.defaultSwitch.spec) | replace "$" "$$" | quote }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: RUST_LOG, value: {{ quote $operator.logLevel }}}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: webhook, containerPort: 8443}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $operator.resources }}
          securityContext:
            {{- include "turnout.restricted" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: Service
metadata:
  {{- include "turnout.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "turnout.operatorSelector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
{{- if gt (int $operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "turnout.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "turnout.operatorSelector" . | nindent 6 }}
{{- end }}
