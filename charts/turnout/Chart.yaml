apiVersion: v2
name: turnout
description: A store-and-forward message switch that you configure with kubectl apply
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [messaging, queue, operator]
annotations: {licenses: Apache-2.0}
