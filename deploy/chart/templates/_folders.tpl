{{/* What `folders` adds to an agent's pod, as YAML: `env`, `mounts`, `volumes`, and the label of pods that stay `together`. */}}
{{- define "fw.folders" -}}
{{- $given := .Values.folders | default dict }}{{ $paths := dict }}{{ $mounts := list }}{{ $volumes := list }}
{{- $together := dict }}

{{- range $name := list "relay" "record" "replay" "skills" }}
{{- with get $given $name }}
{{- if not $given.claim }}{{ fail (printf "folders.%s needs folders.claim, the volume that it is a folder in" $name) }}{{ end }}
{{- $path := printf "/folders/%s" $name }}{{ $_ := set $paths $name (list $path) }}
{{- $mounts = append $mounts (dict "name" "folders" "mountPath" $path "subPath" . "readOnly" (has $name (list "replay" "skills"))) }}
{{- end }}
{{- end }}

{{- if $given.claim }}
{{- if not $mounts }}{{ fail "folders.claim needs at least one of folders.relay, .record, .replay and .skills" }}{{ end }}
{{- if eq $given.claim (toString .Values.ownAgents.dataClaim) }}{{ fail "folders.claim and ownAgents.dataClaim must differ" }}{{ end }}
{{- $volumes = append $volumes (dict "name" "folders" "persistentVolumeClaim" (dict "claimName" $given.claim)) }}
{{- if ne (toString $given.accessMode) "ReadWriteMany" }}{{ $together = dict "fusewright/folders" .Release.Name }}{{ end }}
{{- end }}

{{- with $given.replayConfigMap }}
{{- if $given.replay }}{{ fail "set only one of folders.replay and folders.replayConfigMap" }}{{ end }}
{{- $_ := set $paths "replay" (list "/folders/replay") }}
{{- $mounts = append $mounts (dict "name" "replay" "mountPath" "/folders/replay" "readOnly" true) }}
{{- $volumes = append $volumes (dict "name" "replay" "configMap" (dict "name" .)) }}
{{- end }}

{{- range $k, $map := toStrings ($given.skillConfigMaps | default list) }}
{{- $name := printf "skill-%d" $k }}{{ $path := printf "/folders/%s" $name }}
{{- $_ := set $paths "skills" (append (get $paths "skills" | default list) $path) }}
{{- $mounts = append $mounts (dict "name" $name "mountPath" $path "readOnly" true) }}
{{- $volumes = append $volumes (dict "name" $name "configMap" (dict "name" $map)) }}
{{- end }}

{{- $env := list }}
{{- range $name, $listed := $paths }}
{{- $env = append $env (dict "name" (printf "FUSEWRIGHT_%s" (upper $name)) "value" (join ":" $listed)) }}
{{- end }}
{{- toYaml (dict "env" $env "mounts" $mounts "volumes" $volumes "together" $together) }}
{{- end }}
