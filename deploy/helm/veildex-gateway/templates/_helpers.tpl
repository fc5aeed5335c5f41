{{- define "gateway.selector" -}}
{app.kubernetes.io/name: veildex-gateway, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end }}
