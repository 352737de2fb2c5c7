{{- define "turnout.switchRules" -}}
- apiGroups: [turnout.dev]
  resources: [switches, switchsecrets, policies, routes]
  verbs: [get, list, watch]
- apiGroups: [turnout.dev]
  resources: [switches/status, switchsecrets/status, policies/status, routes/status]
  verbs: [patch]
# Nothing is ever deleted by the operator: owner references see to that.
- apiGroups: [""]
  resources: [secrets, services]
  verbs: [get, list, watch, create, patch]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get, list, watch, create, patch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, patch]
{{- end }}

{{- define "turnout.defaultSwitchRules" -}}
- apiGroups: [turnout.dev]
  resources: [switches]
  resourceNames: [default]
  verbs: [get, create, patch]
{{- end }}

{{- define "turnout.leaseRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "turnout.operator" . }}]
  verbs: [get, update]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "turnout.metadata" . | nindent 2 }}
{{- $name := include "turnout.clusterName" . }}
{{- include "turnout.grant" (dict "root" . "name" (print $name ":lease") "rules" "turnout.leaseRules" "namespace" .Release.Namespace) }}
{{- range .Values.watchNamespaces | default (list "") }}
{{- include "turnout.grant" (dict "root" $ "name" $name "rules" "turnout.switchRules" "namespace" .) }}
{{- end }}
{{- range include "turnout.defaultNamespaces" . | splitList "," | compact }}
{{- include "turnout.grant" (dict "root" $ "name" (print $name ":default-switch") "rules" "turnout.defaultSwitchRules" "namespace" .) }}
{{- end }}
{{- if .Values.rbac.aggregate }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "{{ $name }}:{{ $role }}"
  labels:
    {{- include "turnout.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [turnout.dev]
    resources: [switches, switches/scale, switchsecrets, policies, routes]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
