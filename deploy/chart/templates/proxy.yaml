{{- $name := printf "%s-proxy" (include "fw.name" .) }}
# The agents' only way out. A NetworkPolicy cannot name a host.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "proxy") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "fw.labels" (list . "proxy") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fw.labels" (list . "proxy") | nindent 8 }}
    spec:
      {{- include "fw.pod" (list . .Values.agents 10001) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: proxy
          {{- include "fw.container" (list . .Values.images.agent .Values.agents.resources) | nindent 10 }}
          command: [python, -m, orchestrator.egress]
          ports: [{name: proxy, containerPort: 8888}]
          # Whether port 8888 is listening. tinyproxy would log each TCP probe as an error.
          {{- $listens := `exec: {command: [sh, -c, 'cat /proc/net/tcp* | grep -q ":22B8 0*:0000 0A"']}, timeoutSeconds: 5` }}
          readinessProbe: { {{- $listens }}}
          livenessProbe: { {{- $listens }}, initialDelaySeconds: 10}
          env: [{name: FUSEWRIGHT_EGRESS, value: {{ join "," .Values.agents.egress | quote }}}]
          volumeMounts: [{name: workspace, mountPath: /workspace}]
      volumes: [{name: workspace, emptyDir: {sizeLimit: 8Mi}}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "proxy") | nindent 4 }}
spec:
  selector: {{- include "fw.labels" (list . "proxy") | nindent 4 }}
  ports: [{name: proxy, port: 8888}]
