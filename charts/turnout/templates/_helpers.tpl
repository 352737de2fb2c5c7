{{/* The name of the operator's objects. */}}
{{- define "turnout.operator" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}-operator
{{- end }}

{{/* The prefix of cluster-wide objects, which releases in two namespaces must not share. */}}
{{- define "turnout.clusterName" -}}
{{ include "turnout.operator" . }}:{{ .Release.Namespace }}
{{- end }}

{{/* The name of the webhook's Service and Secret. */}}
{{- define "turnout.webhook" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}-webhook
{{- end }}

{{- define "turnout.webhookConfiguration" -}}
{{ include "turnout.webhook" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "turnout.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "turnout.operatorSelector" -}}
app.kubernetes.io/name: turnout-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "turnout.labels" -}}
{{ include "turnout.operatorSelector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The metadata of an object named after the operator, in the release's namespace. */}}
{{- define "turnout.metadata" -}}
name: {{ include "turnout.operator" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "turnout.labels" . | nindent 2 }}
{{- end }}

{{/* The namespaces that get a default Switch, separated by commas. */}}
{{- define "turnout.defaultNamespaces" -}}
{{- if .Values.defaultSwitch.enabled }}
{{- $namespaces := .Values.defaultSwitch.namespaces | default (list .Release.Namespace) }}
{{- range $namespaces }}
{{- if and $.Values.watchNamespaces (not (has . $.Values.watchNamespaces)) }}
{{- fail (printf "the default Switch's namespace %s is not in watchNamespaces: add it there, or set defaultSwitch.namespaces or defaultSwitch.enabled" .) }}
{{- end }}
{{- end }}
{{- join "," $namespaces }}
{{- end }}
{{- end }}

{{- define "turnout.restricted" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* A Role and its binding to the operator. Takes root, name, rules, and a namespace unless cluster-wide. */}}
{{- define "turnout.grant" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "turnout.grantMetadata" . | nindent 2 }}
rules:
  {{- include .rules .root | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "turnout.grantMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "turnout.operator" .root }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}

{{- define "turnout.grantMetadata" -}}
name: {{ .name | quote }}
{{- with .namespace }}
namespace: {{ quote . }}
{{- end }}
labels:
  {{- include "turnout.labels" .root | nindent 2 }}
{{- end }}
