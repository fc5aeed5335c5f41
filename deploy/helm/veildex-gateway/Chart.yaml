apiVersion: v2
name: veildex-gateway
description: Plain HTTP for a veildex server. It holds the key, so install it beside the application.
version: 0.1.0
appVersion: "0.1.0"
