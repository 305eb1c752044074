{{- if not .Values.redis.external.enabled }}
{{- $name := printf "%s-redis" (include "fw.name" .) }}{{ $redis := .Values.redis }}{{ $remote := .Values.remoteRunners }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "redis") | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- include "fw.labels" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fw.labels" (list . "redis") | nindent 8 }}
    spec:
      {{- include "fw.pod" (list . $redis 999) | nindent 6 }}
      automountServiceAccountToken: false
      initContainers:
        # The same settings and ACLs as every other way of running the stack.
        - name: configure
          {{- include "fw.container" (list . .Values.images.agent $redis.resources) | nindent 10 }}
          command: [python, -m, orchestrator.redis_setup, /settings, --urls=/urls{{ if $remote.enabled }}, --tls=/tls{{ end }}]
          env:
            - {name: FUSEWRIGHT_FSYNC, value: {{ eq (toString $redis.fsync) "false" | ternary "no" $redis.fsync | quote }}}
            {{- if dig "limits" "memory" "" ($redis.resources | default dict) }}
            - name: FUSEWRIGHT_REDIS_MEMORY
              valueFrom: {resourceFieldRef: {containerName: redis, resource: limits.memory, divisor: "1"}}
            {{- end }}
          volumeMounts:
            - {name: settings, mountPath: /settings}
            - {name: urls, mountPath: /urls, readOnly: true}
      containers:
        - name: redis
          {{- include "fw.container" (list . .Values.images.redis $redis.resources) | nindent 10 }}
          command: [redis-server, /settings/redis.conf, --dir, /data]
          ports:
            - {name: redis, containerPort: 6379}
            {{- if $remote.enabled }}
            - {name: tls, containerPort: 6380}
            {{- end }}
          readinessProbe:
            exec:
              command: [sh, -c, 'redis-cli --no-auth-warning -u "$(sed "s/@.*/@127.0.0.1/" /client/client.url)" ping | grep -q PONG']
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: {tcpSocket: {port: redis}, periodSeconds: 10}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: settings, mountPath: /settings, readOnly: true}
            - {name: client, mountPath: /client, readOnly: true}
            {{- if $remote.enabled }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, emptyDir: {}}
        - {name: urls, secret: {secretName: {{ include "fw.redisSecret" . }}, defaultMode: 288}}
        - name: client
          secret: {secretName: {{ include "fw.redisSecret" . }}, defaultMode: 288, items: [{key: client.url, path: client.url}]}
        {{- if $remote.enabled }}
        - {name: tls, secret: {secretName: {{ $remote.tlsSecret | quote }}, defaultMode: 288}}
        {{- end }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ $redis.storage }}}}
        {{- with $redis.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "fw.labels" (list . "redis") | nindent 4 }}
spec:
  selector: {{- include "fw.labels" (list . "redis") | nindent 4 }}
  ports: [{name: redis, port: 6379}]
{{- if $remote.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-tls
  labels: {{- include "fw.labels" (list . "redis") | nindent 4 }}
spec:
  type: {{ $remote.serviceType }}
  {{- if ne $remote.serviceType "ClusterIP" }}
  externalTrafficPolicy: Local  # So that the network policy sees who is calling.
  {{- end }}
  selector: {{- include "fw.labels" (list . "redis") | nindent 4 }}
  ports: [{name: tls, port: 6380}]
{{- end }}
{{- end }}
