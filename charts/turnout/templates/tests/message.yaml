{{- /* `helm test` carries one message through the first default Switch. */}}
{{- $namespace := include "turnout.defaultNamespaces" . | splitList "," | first }}
{{- if $namespace }}
{{- $name := "turnout-helm-test" }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $metadata := dict "name" $name "namespace" $namespace "annotations" $hook }}
apiVersion: turnout.dev/v1alpha1
kind: SwitchSecret
metadata: {{ toJson $metadata }}
---
apiVersion: turnout.dev/v1alpha1
kind: Route
metadata: {{ toJson $metadata }}
spec:
  sources: ["app:{{ $name }}/in"]
  destinations: ["app:{{ $name }}/out"]
  ttl: 10m
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {turnout.dev/client: {{ $name }}}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  # The first try may come before the Route is live.
  restartPolicy: OnFailure
  activeDeadlineSeconds: 240
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext: {{ toJson .Values.operator.podSecurityContext }}
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  volumes:
    - {name: identity, secret: {secretName: {{ $name }}-turnout}}
  {{- $steps := dict
    "initContainers" (list "send" (printf "app:%s/in" $name) "hello")
    "containers" (list "recv" (printf "app:%s/out" $name) "--count=1") }}
  {{- range $field, $args := $steps }}
  {{ $field }}:
    - name: {{ first $args }}
      image: {{ include "turnout.image" $ | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      args: {{ toJson $args }}
      env:
        - {name: TURNOUT_SERVER, value: "turnout-default:8900"}
        - {name: TURNOUT_KEY_FILE, value: /turnout/keys}
        - {name: TURNOUT_CA_FILE, value: /turnout/ca.crt}
      resources: {{ toJson $.Values.operator.resources }}
      securityContext:
        {{- include "turnout.restricted" $ | nindent 8 }}
      volumeMounts:
        - {name: identity, mountPath: /turnout, readOnly: true}
  {{- end }}
{{- end }}
