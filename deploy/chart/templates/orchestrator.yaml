{{- $name := include "fw.name" . }}{{ $own := .Values.orchestrator }}
{{- $service := printf "%s.%s" $name .Release.Namespace }}
{{- $telemetry := .Values.telemetry | default dict }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-orchestrator
  labels: {{- include "fw.labels" (list . "orchestrator") | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector:
    matchLabels: {{- include "fw.labels" (list . "orchestrator") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fw.labels" (list . "orchestrator") | nindent 8 }}
    spec:
      {{- include "fw.pod" (list . $own 10001) | nindent 6 }}
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "fw.labels" (list . "orchestrator") | nindent 14 }}
      {{- include "fw.waitForRedis" (list . "orchestrator" $own.resources) | nindent 6 }}
      containers:
        - name: orchestrator
          {{- include "fw.container" (list . .Values.images.agent $own.resources) | nindent 10 }}
          command: [python, -m, orchestrator.serve, --host=0.0.0.0]
          ports: [{name: http, containerPort: 8470}]
          {{- include "fw.probes" . | nindent 10 }}
          readinessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 5}
          {{- with $telemetry.secret }}
          envFrom: [{secretRef: {name: {{ . | quote }}}}]
          {{- end }}
          env:
            {{- include "fw.env" (list . "orchestrator") | nindent 12 }}
            - {name: FUSEWRIGHT_TOKEN_FILE, value: /token/token}
            - {name: FUSEWRIGHT_URL, value: "http://127.0.0.1:8470"}
            - name: FUSEWRIGHT_HOSTS
              value: {{ concat (list $name $service (print $service ".svc") (print $service ".svc.cluster.local")) (toStrings $own.hosts) | join "," | quote }}
            {{- range $variable, $value := $telemetry.env }}
            - {name: {{ $variable | quote }}, value: {{ toString $value | replace "$" "$$" | toJson }}}
            {{- end }}
          volumeMounts:
            {{- include "fw.mounts" . | nindent 12 }}
            - {name: token, mountPath: /token, readOnly: true}
      volumes:
        {{- include "fw.volumes" (list . "orchestrator") | nindent 8 }}
        - {name: token, secret: {secretName: {{ include "fw.tokenSecret" . }}, defaultMode: 288, items: [{key: token, path: token}]}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "orchestrator") | nindent 4 }}
spec:
  type: {{ $own.serviceType }}
  selector: {{- include "fw.labels" (list . "orchestrator") | nindent 4 }}
  ports: [{name: http, port: 8470}]
