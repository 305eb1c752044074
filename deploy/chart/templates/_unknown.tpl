{{/* The keys of values.yaml, which a template cannot read. What lies deeper is Kubernetes's or the reconciler's to check. */}}
{{- define "fw.known" -}}
images: [agent, runner, redis, pullPolicy, pullSecrets]
orchestrator: [replicas, serviceType, hosts, existingSecret, resources, nodeSelector, tolerations]
reconciler: [replicas, resources, nodeSelector, tolerations]
agents: [resources, nodeSelector, tolerations, keysSecret, models, egress]
ownAgents: [files, secret, dataClaim, resources]
runner: [gpus, gpuResource, runtimeClassName, resources, workspace, nodeSelector, tolerations]
redis: [storage, storageClassName, fsync, resources, nodeSelector, tolerations, existingSecret, external]
remoteRunners: [enabled, host, tlsSecret, serviceType, from]
networkPolicy: [enabled, dashboardFrom, apiServer, proxy]
redis.external: [enabled, port, to, caSecret]
networkPolicy.apiServer: [to, ports]
networkPolicy.proxy: [to, ports]
{{- end }}

{{/* A line for each value that the chart does not read. Helm itself says nothing of them. */}}
{{- define "fw.unknown" -}}
{{- $known := include "fw.known" . | fromYaml }}
{{- range $key, $_ := omit .Values "fleet" "global" "enabled" }}
{{- if not (hasKey $known $key) }}
WARNING: the value {{ $key }} is not one of the chart's, and has no effect.
{{- end }}
{{- end }}
{{- range $section, $keys := $known }}
{{- $given := $.Values }}
{{- range splitList "." $section }}{{ $given = get $given . | default dict }}{{ end }}
{{- range $key, $_ := $given }}
{{- if not (has $key $keys) }}
WARNING: the value {{ $section }}.{{ $key }} has no effect. {{ $section }} takes {{ join ", " $keys }}.
{{- end }}
{{- end }}
{{- end }}
{{- end }}
