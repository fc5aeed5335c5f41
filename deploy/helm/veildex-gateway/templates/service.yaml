apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "gateway.selector" . }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {{ include "gateway.selector" . }}
  ports:
    - {name: https, port: 8443, targetPort: https}
