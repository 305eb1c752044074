apiVersion: v2
name: fusewright
description: Turns PyTorch code into a faster kernel, and proves it.
type: application
version: 1.0.0
kubeVersion: ">=1.27.0-0"
