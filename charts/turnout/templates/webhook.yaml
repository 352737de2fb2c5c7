{{- define "turnout.webhookRules" -}}
# To put its own authority into caBundle.
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "turnout.webhookConfiguration" . | quote }}]
  verbs: [get, patch]
{{- end }}

{{- define "turnout.webhookCertificateRules" -}}
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "turnout.webhook" . }}]
  verbs: [get, update]
{{- end }}

{{- if .Values.sidecar.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "turnout.webhook" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "turnout.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "turnout.operatorSelector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "turnout.webhookConfiguration" . }}
  labels:
    {{- include "turnout.labels" . | nindent 4 }}
webhooks:
  - name: sidecar.turnout.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # Only pods that asked for a sidecar come here, and without one they could not work.
    failurePolicy: Fail
    objectSelector:
      matchExpressions:
        - {key: turnout.dev/sidecar, operator: Exists}
    {{- with .Values.watchNamespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    clientConfig:
      service: {name: {{ include "turnout.webhook" . }}, namespace: {{ .Release.Namespace | quote }}, path: /inject}
{{- $name := include "turnout.clusterName" . }}
{{- include "turnout.grant" (dict "root" . "name" (print $name ":webhook") "rules" "turnout.webhookRules") }}
{{- include "turnout.grant" (dict "root" . "name" (print $name ":webhook-certificate") "rules" "turnout.webhookCertificateRules" "namespace" .Release.Namespace) }}
{{- end }}
