{{- $name := printf "%s-reconciler" (include "fw.name" .) }}{{ $own := .Values.reconciler }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "reconciler") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "reconciler") | nindent 4 }}
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [list, create, patch, delete]}
  # Its own, which owns the others.
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $name }}], verbs: [get]}
  # To say why a replica is not running.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  # For own agents' files. It cannot change or delete a claim.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "reconciler") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
# The reconciler follows these files as they change.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "reconciler") | nindent 4 }}
data:
  fleet.yaml: {{ .Values.fleet | toYaml | toJson }}
  agent.yaml: {{ include "fw.agentPod" (list . false) | toJson }}
  own-agent.yaml: {{ include "fw.agentPod" (list . true) | toJson }}
  runner.yaml: {{ include "fw.runnerPod" . | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fw.name" . }}-agents
  labels: {{- include "fw.labels" (list . "reconciler") | nindent 4 }}
data: {{ toJson .Values.ownAgents.files }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "reconciler") | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  selector:
    matchLabels: {{- include "fw.labels" (list . "reconciler") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fw.labels" (list . "reconciler") | nindent 8 }}
    spec:
      {{- include "fw.pod" (list . $own 10001) | nindent 6 }}
      serviceAccountName: {{ $name }}
      {{- include "fw.waitForRedis" (list . "reconciler" $own.resources) | nindent 6 }}
      containers:
        - name: reconciler
          {{- include "fw.container" (list . .Values.images.agent $own.resources) | nindent 10 }}
          command:
            - python
            - -m
            - orchestrator.fleet.serve
            - kubernetes
            - --stack={{ .Release.Name }}
            - --owner={{ $name }}
            - --templates=/deploy
            - --fleet=/deploy/fleet.yaml
            - --agents=/agents
          {{- include "fw.probes" . | nindent 10 }}
          readinessProbe: {{- include "fw.heartbeatProbe" . | nindent 12 }}
          env:
            {{- include "fw.env" (list . "reconciler") | nindent 12 }}
            - {name: FUSEWRIGHT_BACKUP_REDIS_URL_FILE, value: /redis/backup.url}
          volumeMounts:
            {{- include "fw.mounts" . | nindent 12 }}
            - {name: deploy, mountPath: /deploy, readOnly: true}
            - {name: agents, mountPath: /agents, readOnly: true}
      volumes:
        {{- include "fw.volumes" (list . "reconciler" "backup") | nindent 8 }}
        - {name: deploy, configMap: {name: {{ $name }}}}
        - {name: agents, configMap: {name: {{ include "fw.name" . }}-agents}}
