{{- if .Values.monitoring.dashboards.enabled }}
{{- $labels := merge (include "turnout.labels" . | fromYaml) .Values.monitoring.dashboards.labels }}
{{- range $path, $content := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard-{{ base $path | trimPrefix "turnout-" | trimSuffix ".json" }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
data:
  {{ base $path }}: |
    {{- toString $content | nindent 4 }}
{{- end }}
{{- end }}
