{{/* The pods that the reconciler makes Deployments of. It adds the command, and what the fleet says of each. */}}

{{- define "fw.agentPod" -}}
{{- $root := first . }}{{ $own := last . }}{{ $agents := $root.Values.agents }}{{ $ours := $root.Values.ownAgents -}}
{{- $folders := include "fw.folders" $root | fromYaml -}}
metadata:
  labels: {{- include "fw.labels" (list $root "agent") | nindent 4 }}
    {{- with $folders.together }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- if $own }}
  annotations: {fusewright/access-mode: {{ $ours.accessMode }}}
  {{- end }}
spec:
  {{- include "fw.pod" (list $root $agents 10001) | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 300
  {{- with $folders.together }}
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - {labelSelector: {matchLabels: {{ toJson . }}}, topologyKey: kubernetes.io/hostname}
  {{- end }}
  {{- if and $own (not $ours.dataClaim) }}
  # The top of a volume belongs to root, and git refuses a repository that is another user's.
  initContainers:
    - name: own-folder
      {{- include "fw.container" (list $root $root.Values.images.agent $ours.resources) | nindent 6 }}
      command: [mkdir, -p, /volume/data]
      volumeMounts: [{name: data, mountPath: /volume}]
  {{- end }}
  containers:
    - name: agent
      {{- include "fw.container" (list $root $root.Values.images.agent (ternary $ours.resources $agents.resources $own)) | nindent 6 }}
      {{- include "fw.probes" $root | nindent 6 }}
      readinessProbe: {{- include "fw.heartbeatProbe" $root | nindent 8 }}
      {{- with compact (list $agents.keysSecret (ternary $ours.secret "" $own)) }}
      envFrom:
        {{- range . }}
        - secretRef: {name: {{ . | quote }}}
        {{- end }}
      {{- end }}
      env:
        {{- include "fw.env" (list $root "agent") | nindent 8 }}
        {{- range list "HTTP_PROXY" "HTTPS_PROXY" "http_proxy" "https_proxy" }}
        - {name: {{ . }}, value: "http://{{ include "fw.name" $root }}-proxy:8888"}
        {{- end }}
        {{- with $agents.models }}
        - {name: FUSEWRIGHT_MODEL_SETTINGS, value: {{ replace "$" "$$" . | toJson }}}
        {{- end }}
        {{- range $folders.env }}
        - {{ toJson . }}
        {{- end }}
        {{- if $own }}
        - {name: FUSEWRIGHT_HOME, value: /data/home}
      workingDir: /data
        {{- end }}
      volumeMounts:
        {{- include "fw.mounts" $root | nindent 8 }}
        {{- range $folders.mounts }}
        - {{ toJson . }}
        {{- end }}
        {{- if $own }}
        - {name: data, mountPath: /data{{ if not $ours.dataClaim }}, subPath: data{{ end }}}
        {{- end }}
  volumes:
    {{- include "fw.volumes" (list $root "agent") | nindent 4 }}
    {{- range $folders.volumes }}
    - {{ toJson . }}
    {{- end }}
    {{- if and $own $ours.dataClaim }}
    - {name: data, persistentVolumeClaim: {claimName: {{ $ours.dataClaim | quote }}}}
    {{- else if $own }}
# The reconciler makes one claim for each agent, which its replicas share.
volumeClaimTemplates:
  - metadata:
      name: data
      labels: {{- include "fw.labels" (list $root "agent") | nindent 8 }}
    spec:
      accessModes: [{{ $ours.accessMode }}]
      resources: {requests: {storage: {{ $ours.storage | quote }}}}
      {{- with $ours.storageClassName | default $root.Values.redis.storageClassName }}
      storageClassName: {{ . | quote }}
      {{- end }}
    {{- end }}
{{- end }}

{{- define "fw.runnerPod" -}}
{{- $runner := .Values.runner }}
{{- $gpus := ternary (dict $runner.gpuResource (toString $runner.gpus)) dict (gt (int $runner.gpus) 0) }}
{{- $resources := mergeOverwrite (deepCopy $runner.resources) (dict "limits" $gpus "requests" $gpus) -}}
metadata:
  labels: {{- include "fw.labels" (list . "runner") | nindent 4 }}
  annotations: {fusewright/gpu-resource: {{ $runner.gpuResource | quote }}}
spec:
  {{- include "fw.pod" (list . $runner 10001) | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 300
  shareProcessNamespace: true  # So that the pause process reaps what a kernel leaves behind.
  {{- with $runner.runtimeClassName }}
  runtimeClassName: {{ . | quote }}
  {{- end }}
  containers:
    - name: runner
      {{- include "fw.container" (list . .Values.images.runner $resources) | nindent 6 }}
      {{- include "fw.probes" . | nindent 6 }}
      readinessProbe: {{- include "fw.heartbeatProbe" . | nindent 8 }}
      env:
        {{- include "fw.env" (list . "runner") | nindent 8 }}
        - {name: FUSEWRIGHT_DISPOSABLE, value: "1"}
        # An emptyDir outlives its container, and does not show its limit, so the runner empties and measures it.
        - {name: FUSEWRIGHT_WORKSPACE, value: /workspace}
        - {name: FUSEWRIGHT_WORKSPACE_SIZE, value: {{ $runner.workspace | quote }}}
      volumeMounts: {{- include "fw.mounts" . | nindent 8 }}
  volumes: {{- include "fw.volumes" (list . "runner") | nindent 4 }}
{{- end }}
