{{- define "fw.peer" -}}
{"podSelector": {"matchLabels": {{ include "fw.labels" . | fromYaml | toJson }}}}
{{- end }}

{{- define "fw.ports" -}}
[{{ range $k, $port := . }}{{ if $k }}, {{ end }}{"port": {{ int $port }}}{{ end }}]
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $rules := .Values.networkPolicy }}{{ $external := .Values.redis.external }}
{{- $telemetry := .Values.telemetry | default dict }}
{{- range $part := list "orchestrator" "reconciler" "agent" "runner" "proxy" (ternary "" "redis" $external.enabled) | compact }}
---
# What is not listed is refused, in both directions.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "fw.name" $ }}-{{ $part }}
  labels: {{- include "fw.labels" (list $ $part) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "fw.labels" (list $ $part) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- if eq $part "redis" }}
  ingress:
    - ports: [{port: 6379}]
      from:
        {{- range list "orchestrator" "reconciler" "agent" "runner" }}
        - {{ include "fw.peer" (list $ .) }}
        {{- end }}
    {{- if and $.Values.remoteRunners.enabled $.Values.remoteRunners.from }}
    - {ports: [{port: 6380}], from: {{ toJson $.Values.remoteRunners.from }}}
    {{- end }}
  {{- else }}
  {{- if eq $part "proxy" }}
  ingress: [{ports: [{port: 8888}], from: [{{ include "fw.peer" (list $ "agent") }}]}]
  {{- else if and (eq $part "orchestrator") $rules.dashboardFrom }}
  ingress: [{ports: [{port: 8470}], from: {{ toJson $rules.dashboardFrom }}}]
  {{- end }}
  egress:
    - ports:
        {{- range $rules.dns.ports | default (list 53) }}
        - {port: {{ int . }}, protocol: UDP}
        - {port: {{ int . }}, protocol: TCP}
        {{- end }}
      {{- with $rules.dns.to }}
      to: {{ toJson . }}
      {{- end }}
    {{- if eq $part "proxy" }}
    - {ports: {{ include "fw.ports" $rules.proxy.ports }}{{ with $rules.proxy.to }}, to: {{ toJson . }}{{ end }}}
    {{- else if $external.enabled }}
    - {ports: {{ include "fw.ports" (list $external.port) }}{{ with $external.to }}, to: {{ toJson . }}{{ end }}}
    {{- else }}
    - {ports: [{port: 6379}], to: [{{ include "fw.peer" (list $ "redis") }}]}
    {{- end }}
    {{- if eq $part "agent" }}
    - {ports: [{port: 8888}], to: [{{ include "fw.peer" (list $ "proxy") }}]}
    {{- else if eq $part "reconciler" }}
    - {ports: {{ include "fw.ports" $rules.apiServer.ports }}{{ with $rules.apiServer.to }}, to: {{ toJson . }}{{ end }}}
    {{- else if and (eq $part "orchestrator") $rules.collector (or $telemetry.env $telemetry.secret) }}
    - {ports: {{ include "fw.ports" $rules.collector.ports }}{{ with $rules.collector.to }}, to: {{ toJson . }}{{ end }}}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
