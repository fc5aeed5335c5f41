{{- define "veildex.selector" -}}
{app.kubernetes.io/name: veildex, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end }}
