"""The guard inside other trainers. Each subpackage needs its trainer installed."""
