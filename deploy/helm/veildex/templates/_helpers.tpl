{{- define "veildex.selector" -}}
{app.kubernetes.io/name: veildex, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end }}

{{- define "veildex.memberArgs" -}}
{{- $cluster := .Values.cluster -}}
{{- if or (lt (int $cluster.members) 1) (gt (int $cluster.members) 9) }}
{{- fail "cluster.members must be from 1 to 9" }}
{{- end }}
{{- if not (and (kindIs "slice" $cluster.etcd.urls) $cluster.etcd.urls) }}
{{- fail "cluster.etcd.urls must be a list of etcd's https:// URLs" }}
{{- end }}
{{- range $cluster.etcd.urls }}
{{- if not (hasPrefix "https://" .) }}
{{- fail (printf "cluster.etcd.urls must be https:// URLs, received %s" .) }}
{{- end }}
{{- end -}}
- --member=$(POD_NAME)
- --advertise=$(POD_NAME).{{ .Release.Name }}-members.{{ .Release.Namespace }}.svc:7443
- {{ printf "--cluster=%v" ($cluster.name | default (printf "%s.%s" .Release.Namespace .Release.Name)) | quote }}
- --cluster-secret=/etc/veildex/cluster/secret
- --cluster-ca=/etc/veildex/tls/ca.crt
- {{ printf "--etcd=%s" (join "," $cluster.etcd.urls) | quote }}
- --etcd-ca=/etc/veildex/etcd/ca.crt
{{- if $cluster.etcd.mutual }}
- --etcd-certificate=/etc/veildex/etcd/tls.crt
- --etcd-key=/etc/veildex/etcd/tls.key
{{- end }}
{{- end }}
