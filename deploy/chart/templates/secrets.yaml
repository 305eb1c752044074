{{- $name := include "fw.name" . }}
{{- if and .Values.redis.external.enabled (not .Values.redis.existingSecret) }}
{{- fail "redis.external.enabled needs redis.existingSecret, which holds each role's URL" }}
{{- end }}
{{- with .Values.remoteRunners }}
{{- if and .enabled (or $.Values.redis.external.enabled (not .host) (not .tlsSecret)) }}
{{- fail "remoteRunners.enabled needs remoteRunners.host, remoteRunners.tlsSecret and the chart's own Redis" }}
{{- end }}
{{- end }}
{{- if not .Values.redis.existingSecret }}
{{- $earlier := dig "data" dict (lookup "v1" "Secret" .Release.Namespace (include "fw.redisSecret" .)) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "fw.redisSecret" . }}
  labels: {{- include "fw.labels" (list . "redis") | nindent 4 }}
data:
  {{- range list "agent" "runner" "remote" "reconciler" "orchestrator" "backup" "client" }}
  {{- $kept := get $earlier (printf "%s.url" .) | b64dec | regexFind ":[A-Za-z0-9]+@" | trimAll ":@" }}
  {{- $is_remote := and (eq . "remote") $.Values.remoteRunners.enabled }}
  {{- $place := ternary (printf "%s:6380" $.Values.remoteRunners.host) (printf "%s-redis:6379" $name) $is_remote }}
  {{ . }}.url: {{ printf "%s://%s:%s@%s" (ternary "rediss" "redis" $is_remote) . ($kept | default (randAlphaNum 48)) $place | b64enc }}
  {{- end }}
{{- end }}
{{- if not .Values.orchestrator.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "fw.tokenSecret" . }}
  labels: {{- include "fw.labels" (list . "orchestrator") | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 32 | b64enc) (lookup "v1" "Secret" .Release.Namespace (include "fw.tokenSecret" .)) }}
{{- end }}
