apiVersion: v2
name: veildex
description: A gallery server for protected biometric templates
version: 0.1.0
appVersion: "0.1.0"
