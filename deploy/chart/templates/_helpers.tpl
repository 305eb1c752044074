{{/* The stem of every name. The Service's name must start with a letter. */}}
{{- define "fw.name" -}}
{{ ternary .Release.Name (printf "%s-fusewright" .Release.Name) (contains "fusewright" .Release.Name) | replace "." "-" | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "fw.labels" -}}
app.kubernetes.io/name: fusewright
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fw.redisSecret" -}}
{{ .Values.redis.existingSecret | default (printf "%s-redis" (include "fw.name" .)) }}
{{- end }}

{{- define "fw.tokenSecret" -}}
{{ .Values.orchestrator.existingSecret | default (printf "%s-token" (include "fw.name" .)) }}
{{- end }}

{{/* What every pod has. Takes the root, the values that place it, and its user. */}}
{{- define "fw.pod" -}}
{{- $root := index . 0 }}{{ $place := index . 1 }}{{ $user := index . 2 -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ $user }}
  runAsGroup: {{ $user }}
  fsGroup: {{ $user }}
  fsGroupChangePolicy: OnRootMismatch  # Or each start would open every stored file to the group.
  seccompProfile: {type: RuntimeDefault}
{{- with toStrings $root.Values.images.pullSecrets }}
imagePullSecrets:
{{- range . }}
  - name: {{ . | quote }}
{{- end }}
{{- end }}
{{- with $place.nodeSelector }}
nodeSelector:
{{- range $label, $value := . }}
  {{ $label | quote }}: {{ $value | toString | quote }}
{{- end }}
{{- end }}
{{- with $place.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* What every container has. Takes the root, its image and its resources. */}}
{{- define "fw.container" -}}
image: {{ index . 1 | quote }}
imagePullPolicy: {{ (first .).Values.images.pullPolicy }}
resources: {{ toJson (last .) }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The loop that sends heartbeats also touches this file, so one that is stuck is restarted. */}}
{{- define "fw.heartbeatProbe" -}}
exec: {command: [sh, -c, 'test $(($(date +%s) - $(stat -c %Y /workspace/pulse))) -lt 30']}
periodSeconds: 5
timeoutSeconds: 5
{{- end }}

{{- define "fw.probes" -}}
startupProbe:
  {{- include "fw.heartbeatProbe" . | nindent 2 }}
  failureThreshold: 60
livenessProbe:
  {{- include "fw.heartbeatProbe" . | nindent 2 }}
{{- end }}

{{/* Takes the root, the pod's role and its resources. */}}
{{- define "fw.waitForRedis" -}}
{{- $root := first . -}}
initContainers:
  - name: wait-for-redis
    {{- include "fw.container" (list $root $root.Values.images.agent (last .)) | nindent 4 }}
    command: [python, -m, orchestrator.wait_for_redis]
    env: {{- include "fw.env" . | nindent 6 }}
    volumeMounts: {{- include "fw.mounts" $root | nindent 6 }}
{{- end }}

{{/* The next three give a pod one role's Redis URL, and no other's. They take the root and the roles. */}}
{{- define "fw.env" -}}
- {name: FUSEWRIGHT_REDIS_URL_FILE, value: /redis/{{ index . 1 }}.url}
- {name: FUSEWRIGHT_PULSE_FILE, value: /workspace/pulse}
{{- if (first .).Values.redis.external.caSecret }}
- {name: FUSEWRIGHT_REDIS_CA_FILE, value: /redis/ca.crt}
{{- end }}
{{- end }}

{{- define "fw.mounts" -}}
- {name: workspace, mountPath: /workspace}
- {name: redis, mountPath: /redis, readOnly: true}
{{- end }}

{{- define "fw.volumes" -}}
{{- $root := first . -}}
- name: workspace
  emptyDir: {sizeLimit: {{ eq (index . 1) "runner" | ternary $root.Values.runner.workspace "64Mi" }}}
- name: redis
  projected:
    defaultMode: 288
    sources:
      - secret:
          name: {{ include "fw.redisSecret" $root }}
          items:
          {{- range rest . }}
            - {key: {{ . }}.url, path: {{ . }}.url}
          {{- end }}
      {{- with $root.Values.redis.external.caSecret }}
      - secret: {name: {{ . | quote }}, items: [{key: ca.crt, path: ca.crt}]}
      {{- end }}
{{- end }}
